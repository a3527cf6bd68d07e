// Bar plots of the server's last minute.

import { byId, percent, stamp, whole } from "./dom.js";
import { periods } from "./metrics.js";

const WINDOW_SECONDS = 60;

/** What share of one counter's rise another makes up: in each period as a bar, and over the window as a figure. */
const share = (part, all, unit) => ({
  bar: ({ rise }) => (rise(all) > 0 ? [rise(part) / rise(all), 1] : [0, 0]),
  headline(recent) {
    const [parts, total] = [part, all].map((name) => recent.reduce((sum, { rise }) => sum + rise(name), 0));
    return total > 0 ? [percent(parts / total), `of ${whole(total)} ${unit}`] : ["–", `no ${unit}`];
  },
});

const rate = ({ rise, seconds }) => rise("generation_tokens") / seconds;
const requests = ({ now }) => [now("num_requests_running"), now("num_requests_waiting")];

/** `bar` gives a period's heights, in front and behind, and `headline` a figure and the words after it. */
const PLOTS = {
  throughput: {
    title: "Throughput",
    bar: (period) => [rate(period), 0],
    headline: (recent) => [whole(rate(recent.at(-1))), `tokens/s, peak ${whole(Math.max(...recent.map(rate)))}`],
  },
  queue: {
    title: "Queue",
    bar(period) {
      const [running, waiting] = requests(period);
      return [running, waiting && running + waiting];
    },
    headline(recent) {
      const [running, waiting] = requests(recent.at(-1));
      return [whole(waiting), `waiting, ${whole(running)} running`];
    },
  },
  hits: { title: "Cache hits", ...share("prefix_cache_hits", "prefix_cache_queries", "prompt tokens") },
  acceptance: {
    title: "Draft acceptance",
    ...share("spec_decode_num_accepted_tokens", "spec_decode_num_draft_tokens", "drafted tokens"),
  },
};

/** Draws the plots, and keeps them current for as long as the page is open. */
export async function plotMetrics() {
  for (const [id, { title }] of Object.entries(PLOTS)) {
    const figure = byId("plots").appendChild(Object.assign(stamp("plot"), { id }));
    figure.querySelector("figcaption").textContent = title;
    figure.querySelector("svg").setAttribute("viewBox", `${0.5 - WINDOW_SECONDS} -1 ${WINDOW_SECONDS} 1`);
  }
  let recent = [];
  for await (const period of periods()) {
    const [link, textContent] = [byId("link"), period ? "Live" : "No answer"];
    if (link.textContent !== textContent) Object.assign(link, { textContent, className: period ? "live" : "" });
    if (!period) continue;
    recent = [...recent.filter(({ time }) => period.time - time < WINDOW_SECONDS), period];
    for (const [id, plot] of Object.entries(PLOTS)) draw(byId(id), plot, recent);
  }
}

function draw(figure, { bar, headline }, recent) {
  const [value, words] = figure.querySelector("p").children;
  [value.textContent, words.textContent] = headline(recent);
  const bars = recent.map(bar);
  const top = Math.max(1, ...bars.flat());
  const x = (index) => recent[index].time - recent.at(-1).time;
  for (const [layer, selector] of [".front", ".behind"].entries()) {
    const strokes = bars.map((heights, index) => (heights[layer] ? `M${x(index)} 0V${-heights[layer] / top}` : ""));
    figure.querySelector(selector).setAttribute("d", strokes.join(""));
  }
}
