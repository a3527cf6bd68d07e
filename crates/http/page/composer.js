// The message being written: its text, and images that are picked, pasted or dropped.

import { byId, report, stamp } from "./dom.js";

const form = byId("composer");
const draft = byId("draft");
const attachments = byId("attachments");

/** Enables the composer. `submit` is called when the user sends a message that is not blank. */
export function openComposer({ takesImages, submit }) {
  draft.disabled = byId("send").disabled = false;
  draft.focus();
  draft.addEventListener("keydown", (event) => {
    // Safari ends an input method's composition before its Enter arrives, which then has the code 229.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    form.requestSubmit();
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (draft.value.trim() || attachments.firstChild) submit();
  });
  byId("starters").addEventListener("click", ({ target }) => {
    if (!target.matches("button")) return;
    draft.value = target.textContent;
    form.requestSubmit();
  });
  byId("attach").hidden = !takesImages;
  receiveFiles(takesImages ? attachFiles : () => report("This model does not take images."));
}

/** Empties the composer, and returns its `{text, images}`. An image is `{src, alt}`: a data URL and a name. */
export function takeDraft() {
  const images = [...attachments.querySelectorAll("img")].map(({ src, alt }) => ({ src, alt }));
  const text = draft.value;
  draft.value = "";
  attachments.replaceChildren();
  draft.focus();
  return { text, images };
}

/** Gives back a message that got no reply, ahead of anything typed since. */
export function restoreDraft({ text, images }) {
  draft.value = [text, draft.value].filter(Boolean).join("\n");
  images.forEach(attach);
}

/** Offers Stop in place of Send. */
export function showBusy(isBusy) {
  if (document.activeElement === byId("stop")) draft.focus();
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
}

function receiveFiles(receive) {
  const picker = byId("picker");
  byId("attach").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    receive([...picker.files]);
    picker.value = "";
  });
  draft.addEventListener("paste", (event) => {
    // Office programs copy text together with a picture of it.
    const { files, types } = event.clipboardData;
    if (files.length === 0 || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    receive([...files]);
  });
  // Left to the browser, a dropped file would replace the page, and with it the conversation.
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      form.classList.toggle("dropping", type === "dragover");
      if (type === "drop") receive([...event.dataTransfer.files]);
    });
  }
}

async function attachFiles(files) {
  report();
  for (const file of files) {
    try {
      const src = await dataUrl(file);
      await Object.assign(new Image(), { src }).decode();
      attach({ src, alt: file.name });
    } catch {
      report(`${file.name} cannot be read as an image. Attach a PNG, JPEG, WebP or GIF file.`);
    }
  }
}

function dataUrl(file) {
  return new Promise((resolve, onerror) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror });
    reader.readAsDataURL(file);
  });
}

function attach(image) {
  const item = attachments.appendChild(stamp("attachment"));
  Object.assign(item.querySelector("img"), image);
  const remove = item.querySelector("button");
  remove.ariaLabel = `Remove ${image.alt}`;
  remove.addEventListener("click", () => {
    item.remove();
    draft.focus();
  });
}
