// Requests to the server. Paths are relative, so the page also works under a proxy's prefix.

import { byId } from "./dom.js";

const STORED_KEY = "russet-api-key";

/** The response to a request, once it has succeeded. A 401 asks for the key and tries again. */
export async function call(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem(STORED_KEY);
    const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers }).catch(failWith("The server cannot be reached."));
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
    }
    await askForKey(key !== null);
  }
}

/** The chunks of a streamed chat completion. */
export async function* chunks(request, signal) {
  const headers = { "Content-Type": "application/json" };
  const body = JSON.stringify({ ...request, stream: true });
  const response = await call("v1/chat/completions", { method: "POST", headers, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const cutShort = "The connection closed before the reply was complete.";
  for (let unfinished = ""; ; ) {
    const { value, done } = await reader.read().catch(failWith(cutShort));
    if (done) throw new Error(cutShort);
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

/** Browsers describe every network failure alike, and obscurely. */
const failWith = (message) => (cause) => Promise.reject(new Error(message, { cause }));

/** Resolves when the dialog closes. Requests that are refused together share it. */
function askForKey(wasRefused) {
  const dialog = byId("key");
  const form = dialog.querySelector("form");
  form.onsubmit = () => sessionStorage.setItem(STORED_KEY, form.elements.key.value.trim());
  if (!dialog.open) {
    form.reset();
    byId("key-refused").hidden = !wasRefused;
    dialog.showModal();
  }
  return new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
}
