// The conversation: its messages, and the request that is under way.

import { chunks } from "./api.js";
import { restoreDraft, showBusy, takeDraft } from "./composer.js";
import { byId, element, report, stamp } from "./dom.js";
import { Reply } from "./reply.js";

const ALTERNATIVES = 5;

const transcript = byId("transcript");
let history = [];
/** Aborts the request that is under way, if any. */
let running = null;

/** Sends the composer's message. One that gets no reply goes back there, so a refusal does not spoil later turns. */
export async function send() {
  if (running) return;
  const [draft, reply, conversation] = [takeDraft(), new Reply(), history];
  const [question, view] = [userMessage(draft), questionView(draft)];
  running = new AbortController();
  transcript.append(view, reply.view);
  view.scrollIntoView();
  report();
  showBusy(true);
  let isAnswered = true;
  try {
    for await (const chunk of chunks(request([...conversation, question]), running.signal)) reply.add(chunk);
  } catch (error) {
    if (!running.signal.aborted) report(error.message);
    reply.end(running.signal.aborted ? "Stopped" : "Failed");
    isAnswered = !reply.isEmpty;
  }
  if (isAnswered) {
    conversation.push(question, reply.message);
  } else if (conversation === history) {
    view.remove();
    reply.view.remove();
    restoreDraft(draft);
  }
  running = null;
  showBusy(false);
}

/** Closing the connection is what cancels the server's work. */
export function stop() {
  running?.abort();
}

export function newChat() {
  stop();
  history = [];
  transcript.replaceChildren();
  report();
  byId("draft").focus();
}

/** Keeps the end of the conversation in view, unless the reader has scrolled away from it. */
export function followEnd() {
  const scroller = byId("scroller");
  let [isFollowing, lastTop] = [true, 0];
  scroller.addEventListener("scroll", () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    isFollowing = scrollHeight - scrollTop - clientHeight < 32 || (isFollowing && scrollTop >= lastTop);
    lastTop = scrollTop;
  });
  const observer = new ResizeObserver(() => isFollowing && scroller.scrollTo(0, scroller.scrollHeight));
  observer.observe(transcript);
  observer.observe(scroller);
}

function request(messages) {
  const { system, temperature, limit, shade } = byId("settings").elements;
  const number = (input) => (input.value === "" ? undefined : input.valueAsNumber);
  return {
    messages: system.value.trim() ? [{ role: "system", content: system.value }, ...messages] : messages,
    temperature: number(temperature),
    max_tokens: number(limit),
    return_progress: true,
    ...(shade.checked && { logprobs: true, top_logprobs: ALTERNATIVES }),
  };
}

function userMessage({ text, images }) {
  const parts = images.map(({ src }) => ({ type: "image_url", image_url: { url: src } }));
  return { role: "user", content: parts.length > 0 ? [...parts, { type: "text", text }] : text };
}

function questionView({ text, images }) {
  const view = stamp("question");
  view.querySelector(".images").append(...images.map((image) => element("img", image)));
  view.querySelector("p").textContent = text;
  return view;
}
