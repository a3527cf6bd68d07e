// Asks the server what its model can do, and wires the page to match.

import { explainTokens } from "./alternatives.js";
import { call } from "./api.js";
import { followEnd, newChat, send, stop } from "./chat.js";
import { openComposer } from "./composer.js";
import { byId, report } from "./dom.js";
import { plotMetrics } from "./plots.js";

followEnd();
explainTokens();
byId("stop").addEventListener("click", stop);
byId("new-chat").addEventListener("click", newChat);

try {
  const [{ id, capabilities }] = (await (await call("v1/models")).json()).data;
  Object.assign(byId("model"), { textContent: id, title: id });
  document.title = `${id} · Russet`;
  plotMetrics();
  if (!capabilities.chat) throw new Error("This model has no chat template. Send it text through /v1/completions.");
  openComposer({ takesImages: capabilities.images, submit: send });
} catch (error) {
  byId("welcome").hidden = true;
  report(error.message);
}
