// Reads /metrics once a second, while the page is visible.

import { call } from "./api.js";

const PERIOD_MS = 1000;
const PATIENCE_MS = 10_000;

/**
 * Yields `{time, seconds, now, rise}` for each period, or null if the server did not answer. `now(name)` is a gauge,
 * and `rise(name)` is what a counter gained in those seconds. Names lack their `vllm:`.
 */
export async function* periods() {
  for (let last = null; ; await new Promise((resolve) => setTimeout(resolve, PERIOD_MS))) {
    while (document.hidden) {
      last = null;
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
    const [before, after] = [last, await read().catch(() => null)];
    last = after;
    if (!after) yield null;
    else if (before) yield between(before, after);
  }
}

async function read() {
  const text = await (await call("metrics", { signal: AbortSignal.timeout(PATIENCE_MS) })).text();
  // The greedy match passes over whatever the model's name holds.
  const samples = [...text.matchAll(/^vllm:(\w+)(?:\{[^\n]*\})? (\S+)$/gm)];
  return { time: performance.now() / 1000, values: new Map(samples.map(([, name, value]) => [name, Number(value)])) };
}

function between(before, after) {
  const now = (name) => after.values.get(name) ?? 0;
  // Counters fall when the server restarts.
  const rise = (name) => Math.max(0, now(`${name}_total`) - (before.values.get(`${name}_total`) ?? 0));
  return { time: after.time, seconds: after.time - before.time, now, rise };
}
