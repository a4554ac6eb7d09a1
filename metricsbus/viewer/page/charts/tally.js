// Where in the run a table's rows are: for a search or a filter, the share of each step's rows that match.

import { fill, grouped, h } from "base/dom";
import { number, percent } from "base/format";
import { changed } from "base/route";
import { whenInView } from "charts/curves";
import { linesFigure } from "charts/lines";
import { colour, stroke } from "charts/looks";
import { Plot } from "charts/plot";
import { ask } from "data/source";

/** A line for each split of some tallied rows. `value` and `describe` take a row. */
export function tallyLines(table, rows, value, describe, href) {
  return [...grouped(rows, (row) => row.split)].map(([split, own]) => ({
    name: split,
    colour: colour(Math.max(0, table.splits.indexOf(split))),
    dash: "",
    x: own.map((row) => row.step),
    y: own.map(value),
    describe: (i) => describe(own[i]),
    href: (i) => href(own[i]),
  }));
}

export const splitLegend = (lines) => lines.map((line) => h("span.soft", {}, stroke(line), line.name));

export function tallyChart(table, query) {
  if (!query.search && query.finding == null && !query.where.length) return null;
  const everywhere = {
    ...query,
    first_step: null,
    last_step: null,
    where: query.where.filter(([name]) => name !== "evaluation"),
  };
  const plot = new Plot(`tally ${JSON.stringify({ ...everywhere, offset: 0 })}`, "low");
  const [title, legend] = [h("span", {}, "Share of each step that matches"), h("span.inline-legend")];
  const node = h("article.card.chart", { "data-chart": "matches" }, h("h3", {}, title, legend), plot.node);
  let isDrawn = false;
  // Drawn once: a search of a growing run is repeated only when the reader asks.
  return whenInView(node, async () => {
    if (isDrawn) return;
    const matches = new Map((await ask("tally", everywhere)).map((row) => [`${row.step} ${row.split}`, row.count]));
    const rows = table.steps
      .filter(({ split, held }) => held !== 0 && (query.splits?.includes(split) ?? true))
      .map(({ split, step, count, held }) => ({
        split,
        step,
        of: held ?? count,
        count: matches.get(`${step} ${split}`) ?? 0,
      }));
    const lines = tallyLines(
      table,
      rows,
      (row) => row.count / row.of,
      (row) => `${number(row.count)} of ${number(row.of)} (${percent(row.count / row.of)})`,
      (row) => changed({ split: row.split, from: row.step, to: row.step, offset: null }),
    );
    const first = rows.find((row) => row.count > 0);
    if (first) title.append(h("span.soft", {}, ` · first at step ${number(first.step)} of ${first.split}`));
    fill(legend, splitLegend(lines));
    isDrawn = true;
    await plot.show(linesFigure(lines, { yaxis: { tickformat: "~%", rangemode: "tozero", nticks: 4 } }));
  });
}
