// One reply as it streams: the prefill bar, then reasoning and the answer, then its figures.

import { appendRun } from "./alternatives.js";
import { element, stamp, whole } from "./dom.js";
import { Aligner } from "./tokens.js";

export class Reply {
  view = stamp("reply");
  /** As the next request sends it back. */
  message = { role: "assistant", content: "", reasoning: "" };
  #aligner = new Aligner();
  #prefill = this.view.querySelector(".prefill");
  #paragraphs = { reasoning: this.view.querySelector(".reasoning"), content: this.view.querySelector(".answer") };

  get isEmpty() {
    return !this.message.content && !this.message.reasoning;
  }

  add({ choices: [{ delta, logprobs, finish_reason: reason }], prompt_progress: progress, timings }) {
    if (progress) this.#showProgress(progress);
    for (const token of logprobs?.content ?? []) this.#aligner.add(token);
    for (const field of ["reasoning", "content"]) if (delta[field]) this.#write(field, delta[field]);
    if (timings) this.end(...figures(timings), reason === "length" && "Reached the token limit");
  }

  /** Ends the reply with those of `facts` that are not false. */
  end(...facts) {
    this.#prefill.hidden = true;
    const items = facts.filter(Boolean).map((textContent) => element("li", { textContent }));
    this.view.querySelector(".facts").append(...items);
    this.view.ariaBusy = "false";
  }

  #showProgress({ total, cache, processed }) {
    const cached = cache > 0 ? ` (${whole(cache)} cached)` : "";
    const [label, bar] = this.#prefill.children;
    label.textContent = `Reading the prompt: ${whole(processed)} of ${whole(total)} tokens${cached}`;
    Object.assign(bar, { max: total, value: processed });
  }

  #write(field, text) {
    this.#prefill.hidden = true;
    this.message[field] += text;
    this.#paragraphs[field].parentElement.hidden = false;
    for (const run of this.#aligner.align(text)) appendRun(this.#paragraphs[field], run);
  }
}

function figures(timings) {
  const { predicted_n: tokens, predicted_per_second: rate, cache_n: cached, draft_n: drafted } = timings;
  const wait = timings.prompt_ms;
  return [
    `${whole(tokens)} ${tokens === 1 ? "token" : "tokens"}`,
    rate > 0 && `${whole(rate)} a second`,
    `first after ${wait < 1000 ? `${whole(wait)} ms` : `${(wait / 1000).toFixed(1)} s`}`,
    cached > 0 && `${whole(cached)} of ${whole(cached + timings.prompt_n)} prompt tokens cached`,
    drafted > 0 && `${whole(timings.draft_n_accepted)} of ${whole(drafted)} drafts accepted`,
  ];
}
