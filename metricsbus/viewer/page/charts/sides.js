// The logged curve of a compared metric, for each side: the mean of its seeds, in a band from the lowest to the highest.

import { fill, h, unique } from "base/dom";
import { counted, number } from "base/format";
import { link } from "base/route";
import { whenInView } from "charts/curves";
import { linesFigure } from "charts/lines";
import { colour } from "charts/looks";
import { Plot } from "charts/plot";
import { splitLegend } from "charts/tally";
import { behind } from "data/examples";
import { ask } from "data/source";

/** The keys that log a column's mean under another name. */
const KEYS = new Map(
  Object.entries({
    correct: "pass_at_1",
    accuracy: "rewards/accuracies",
    margin: "rewards/margins",
    length: "completions/mean_length",
  }),
);

export function sidesChart(sides, split, metric) {
  const all = unique([...sides.a, ...sides.b]);
  const isLogged = (key) =>
    all.every((run) => run.charts.some((chart) => chart.key === key && chart.splits.includes(split)));
  const key = [metric, `${metric}/mean`, KEYS.get(metric)].find(isLogged);
  if (!key || all.length < 2) return null;
  const [plot, legend] = [new Plot(`sides ${key} ${split} ${all.map((run) => run.index)}`), h("span.inline-legend")];
  const node = h(
    "article.card.chart",
    { "data-chart": "sides" },
    h("h3", {}, h("span", {}, `${key} in ${split}, as logged`), legend),
    plot.node,
  );
  return whenInView(node, async () => {
    const lines = await Promise.all(["a", "b"].map((name) => sideLine(name, sides[name], key, split)));
    fill(legend, splitLegend(lines));
    await plot.show(linesFigure(lines.filter((line) => line.x.length)));
  });
}

/** Only at the steps where every seed has a value, since a mean over other seeds would jump. */
async function sideLine(name, side, key, split) {
  const answers = await Promise.all(side.map((run) => ask("curves", { run: run.index, key })));
  const seeds = answers
    .map((answer) => answer.find((series) => series.split === split && !series.stock) ?? { x: [] })
    .map(({ x, y }) => new Map(x.map((step, i) => [step, y[i]])));
  const x = [...seeds[0].keys()].filter((step) => seeds.every((seed) => seed.get(step) != null));
  const over = (summarise) => x.map((step) => summarise(seeds.map((seed) => seed.get(step))));
  const y = over((values) => values.reduce((a, b) => a + b) / values.length);
  const band = side.length > 1 && {
    low: over((values) => Math.min(...values)),
    high: over((values) => Math.max(...values)),
  };
  return {
    name: `${name.toUpperCase()}: ${band ? `mean and range of ${counted(side.length, "seed")}` : side[0].name}`,
    colour: colour(side[0].index),
    dash: "",
    x,
    y,
    band,
    describe: (i) => number(y[i]) + (band ? ` (${number(band.low[i])} to ${number(band.high[i])})` : ""),
    href: (i) => link("examples", behind(side[0], split, x[i])),
  };
}
