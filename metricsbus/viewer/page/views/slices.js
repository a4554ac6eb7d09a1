// One key by slice: a line for each, beside their ranking by latest value.

import { empty, menu, named } from "base/controls";
import { fill, h, unique } from "base/dom";
import { number } from "base/format";
import { changed, go } from "base/route";
import { badges, curvesFigure, lineOf, thinningNotes, whenInView } from "charts/curves";
import { traceName } from "charts/lines";
import { colour, dash, sparkline } from "charts/looks";
import { Plot } from "charts/plot";
import { splitLegend } from "charts/tally";
import { sliceFilter } from "data/examples";
import { refreshOn, runs, shownRuns } from "data/runs";
import { ask } from "data/source";
import { chartSettings } from "views/curves";
import { HEADLINES } from "views/overview";

const titleOf = ({ key, column }) => `${key} by ${column}`;
const importance = ({ key }) => (HEADLINES.includes(key) ? HEADLINES.indexOf(key) : HEADLINES.length);

export function slices(params) {
  const all = shownRuns()
    .flatMap((run) => run.slices)
    .sort((a, b) => importance(a) - importance(b));
  const onNewSlices = refreshOn(() => shownRuns().map((run) => run.slices));
  const isDue = shownRuns().some((run) => run.sliceBy);
  if (!all.length)
    return [
      empty(isDue ? "No slices have been logged yet." : 'No slices. MetricsBus(slice_by="column") adds them.'),
      onNewSlices,
    ];
  const chart = all.find((each) => titleOf(each) === params.chart) ?? all[0];
  const title = titleOf(chart);
  const splits = unique(all.filter((each) => titleOf(each) === title).flatMap((each) => each.splits));
  const split = splits.includes(params.split) ? params.split : splits[0];
  const ofRuns = shownRuns().filter((run) =>
    run.slices.some((each) => titleOf(each) === title && each.splits.includes(split)),
  );

  const plot = new Plot(`slices ${title} ${split}`, "tall");
  const [marks, remarks, ranking] = [h("span"), h("div"), h("section.card.ranking")];
  const card = h(
    "article.card.chart",
    { "data-chart": title },
    h("h3", {}, h("span", {}, `${title}: ${split}`), marks),
    plot.node,
    ofRuns.length > 1 && keyToRuns(ofRuns),
    remarks,
  );
  return [
    onNewSlices,
    h(
      "div.tools",
      {},
      menu("Key", named(unique(all.map(titleOf))), title, (value) => go(changed({ chart: value }))),
      menu("Split", named(splits), split, (value) => go(changed({ split: value }))),
      chartSettings(),
      h("span.hint", {}, "Hover over a slice to pick out its line. Click for its examples."),
    ),
    whenInView(h("div.beside", {}, card, ranking), async () => {
      const lines = await linesOf(ofRuns, chart, split);
      fill(marks, badges(lines));
      fill(remarks, thinningNotes(lines));
      fill(ranking, rankingOf(lines, plot));
      await plot.show(curvesFigure(lines, ofRuns));
    }),
  ];
}

/** A slice has its colour in every run, and a run has its dashes. */
const keyToRuns = (ofRuns) =>
  h(
    "div.inline-legend.key-to-runs",
    {},
    splitLegend(ofRuns.map((run, place) => ({ name: run.name, colour: "currentColor", dash: dash(place) }))),
  );

async function linesOf(ofRuns, { key, column }, split) {
  const answers = await Promise.all(ofRuns.map((run) => ask("curves", { run: run.index, key, column })));
  const values = unique(answers.flat().map((series) => series.slice)).sort();
  return ofRuns.flatMap((run, place) => {
    const own = answers[place].filter((series) => series.split === split);
    return own.map((series) => {
      const index = values.indexOf(series.slice);
      return {
        ...lineOf(run, series, [
          sliceFilter(
            run,
            column,
            series.slice,
            own.map((each) => each.slice),
          ),
        ]),
        name: runs.length > 1 ? `${run.name} · ${series.slice}` : series.slice,
        colour: colour(index),
        dash: dash(ofRuns.length > 1 ? place : Math.floor(index / 10)),
      };
    });
  });
}

function rankingOf(lines, plot) {
  const values = lines.flatMap((line) => line.y).filter((value) => value !== null);
  const scale = [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];
  const lastStep = Math.max(...lines.map((line) => line.x.at(-1)));
  const ranked = lines.toSorted((a, b) => (b.y.at(-1) ?? -Infinity) - (a.y.at(-1) ?? -Infinity));
  return [
    h("h3", {}, `Ranked at step ${number(lastStep)}`),
    ranked.map((line, place) =>
      h(
        "a",
        {
          href: line.href(line.x.length - 1),
          onmouseenter: () => plot.emphasise(traceName(lines.indexOf(line))),
          onmouseleave: () => plot.emphasise(null),
        },
        h("span.soft", {}, place + 1),
        h("span", {}, line.name, line.x.at(-1) < lastStep && h("small", {}, ` (step ${number(line.x.at(-1))})`)),
        sparkline(line, scale),
        h("b", {}, number(line.y.at(-1))),
        h("span.soft", {}, line.n.at(-1) !== null && `n = ${number(line.n.at(-1))}`),
      ),
    ),
  ];
}
