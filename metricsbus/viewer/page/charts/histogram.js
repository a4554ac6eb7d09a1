// A histogram at one step, over the outline of the first. A bar leads to the examples in its range.

import { notes } from "base/controls";
import { fill, h } from "base/dom";
import { number, percent } from "base/format";
import { link } from "base/route";
import { whenInView } from "charts/curves";
import { colour } from "charts/looks";
import { Plot } from "charts/plot";
import { behind } from "data/examples";
import { withName } from "data/runs";
import { ask } from "data/source";

/** The column of the examples that each built-in histogram counts. */
const COLUMNS = new Map([
  ["hist/reward", "reward"],
  ["hist/advantage", "advantage"],
  ["hist/length", "length"],
  ["pairs/margin", "margin"],
]);

export function histogramCard(run, key, split) {
  const plot = new Plot(`histogram ${run.index} ${split} ${key}`);
  const [caption, remarks] = [h("span.soft"), h("div")];
  const slider = h("input", { type: "range", min: 0, "aria-label": `Step of ${key}`, oninput: () => draw(true) });
  let [logs, chosenStep] = [[], null];

  function draw(byReader) {
    const log = logs[slider.value];
    if (byReader) chosenStep = log === logs.at(-1) ? null : log.step;
    fill(caption, `Step ${number(log.step)}`, log !== logs[0] && `, over step ${number(logs[0].step)} in grey`);
    return plot.show({
      traces: [log !== logs[0] && bars(logs[0], "rgba(128, 138, 158, 0.3)"), bars(log, colour(run.index))].filter(
        Boolean,
      ),
      layout: { barmode: "overlay", yaxis: { tickformat: ".0%" } },
      targetAt: (pointer) => binAt(pointer, run, key, split, log),
    });
  }

  const node = h(
    "article.card.chart",
    { "data-histogram": key },
    h("h3", {}, h("span", {}, key), h("span.soft", {}, withName(run, split))),
    plot.node,
    h("div.slider", {}, slider, caption),
    remarks,
  );
  return whenInView(node, async () => {
    const answer = await ask("histograms", { run: run.index, key, split });
    logs = answer.logs;
    slider.max = logs.length - 1;
    slider.value = logs.findLastIndex((log) => log.step <= (chosenStep ?? Infinity));
    slider.hidden = logs.length < 2;
    fill(remarks, notes(answer.notes));
    await draw(false);
  });
}

const total = (log) => log.counts.reduce((a, b) => a + b, 0) || 1;

function bars(log, color) {
  const { edges, counts } = log;
  const sum = total(log);
  return {
    type: "bar",
    x: counts.map((_, i) => (edges[i] + edges[i + 1]) / 2),
    y: counts.map((count) => count / sum),
    width: counts.map((_, i) => edges[i + 1] - edges[i] || 0.05),
    marker: { color, opacity: 0.85 },
  };
}

function binAt(pointer, run, key, split, log) {
  const { edges, counts } = log;
  const distance = (i) => Math.abs((edges[i] + edges[i + 1]) / 2 - pointer.x);
  const [bin] = [...counts.keys()].filter((i) => counts[i] > 0).sort((a, b) => distance(a) - distance(b));
  if (bin == null) return null;
  const column = COLUMNS.get(key);
  // The outer edges are the extremes, rounded, so the outer bins are left open.
  const where = [bin > 0 && [column, "≥", edges[bin]], bin < counts.length - 1 && [column, "<", edges[bin + 1]]];
  const share = counts[bin] / total(log);
  return {
    ring: [pointer.leftOf((edges[bin] + edges[bin + 1]) / 2), pointer.topOf(share)],
    tip: [
      h("h4", {}, `${number(edges[bin])} to ${number(edges[bin + 1])}`),
      h("p", {}, `${number(counts[bin])} (${percent(share)})`),
    ],
    href: link("examples", behind(run, split, log.step, column ? where.filter(Boolean) : [])),
  };
}
