// Finding and making elements, and writing numbers. Text enters the page only as text nodes.

export const byId = (id) => document.getElementById(id);

/** A copy of the element in the `<template>` called `id`. */
export const stamp = (id) => document.importNode(byId(id).content.firstElementChild, true);

export const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

export const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;

export const percent = (share, digits = 0) => `${(share * 100).toFixed(digits)}%`;

/** Shows `message` above the composer, or clears what is there. */
export function report(message = "") {
  byId("error").textContent = message;
}
