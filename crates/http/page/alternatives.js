// Shaded tokens, and the card that shows what else the model might have said.

import { byId, element, percent, stamp } from "./dom.js";

const GAP_PIXELS = 8;

const card = byId("alternatives");
const scroller = byId("scroller");
const tokensOf = new WeakMap();
let described = null;

/** Appends `text` to `paragraph`, shaded by the probability of all its `tokens` together. */
export function appendRun(paragraph, { text, tokens }) {
  if (tokens.length === 0) return paragraph.append(text);
  // The space that starts a word is left bare, so that words stand apart.
  const word = text.replace(/^ (?=\S)/, "");
  if (word !== text) paragraph.append(" ");
  // A paragraph is one tab stop, and the arrow keys move within it.
  const tabIndex = paragraph.firstElementChild ? -1 : 0;
  const span = element("span", { className: "token", textContent: word, tabIndex });
  span.style.setProperty("--probability", Math.exp(tokens.reduce((sum, token) => sum + token.logprob, 0)));
  tokensOf.set(span, tokens);
  paragraph.append(span);
}

/** Shows the card for the token that is pointed at, tapped or focused. */
export function explainTokens() {
  for (const type of ["pointerover", "focusin"]) document.addEventListener(type, (event) => show(event.target));
  scroller.addEventListener("focusout", () => show(null));
  scroller.addEventListener("scroll", () => described && place(described));
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") show(null);
    if (!tokensOf.has(event.target) || event.altKey || event.metaKey) return;
    const { previousElementSibling: ArrowLeft, nextElementSibling: ArrowRight, parentElement } = event.target;
    const { firstElementChild: Home, lastElementChild: End } = parentElement;
    const next = { ArrowLeft, ArrowRight, Home, End }[event.key];
    if (!next) return;
    event.preventDefault();
    next.focus();
  });
}

function show(target) {
  described?.removeAttribute("aria-describedby");
  described = tokensOf.has(target) ? target : null;
  card.hidden = true;
  if (!described) return;
  described.setAttribute("aria-describedby", card.id);
  card.replaceChildren(...tokensOf.get(described).map(candidates));
  place(described);
}

/** The likeliest tokens at one position, and the chosen one even if it is not among them. */
function candidates(chosen) {
  const isChosen = (token) => token.token === chosen.token && token.logprob === chosen.logprob;
  const tokens = chosen.top_logprobs.some(isChosen) ? chosen.top_logprobs : [...chosen.top_logprobs, chosen];
  const list = element("ol");
  for (const token of tokens) {
    const row = list.appendChild(stamp("candidate"));
    const probability = Math.exp(token.logprob);
    row.querySelector("code").textContent = legible(token.token);
    row.querySelector("span").textContent = probability < 0.001 ? "<0.1%" : percent(probability, 1);
    row.style.setProperty("--probability", probability);
    row.ariaCurrent = isChosen(token) ? "true" : null;
  }
  return list;
}

/** White space as signs, and part of a character as its bytes. */
const legible = (name) =>
  name.replace(/^bytes:(?=.*\\x)/, "").replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥");

/** Above the token if there is room, or else below it, inside the window; nowhere while the token is out of sight. */
function place(token) {
  const { left, top, bottom } = token.getBoundingClientRect();
  const view = scroller.getBoundingClientRect();
  card.hidden = bottom < view.top || top > view.bottom;
  const { offsetWidth: width, offsetHeight: height } = card;
  const above = top - height - GAP_PIXELS;
  const within = (start, room) => `${Math.max(GAP_PIXELS, Math.min(start, room - GAP_PIXELS))}px`;
  card.style.left = within(left, innerWidth - width);
  card.style.top = within(above >= GAP_PIXELS ? above : bottom + GAP_PIXELS, innerHeight - height);
}
