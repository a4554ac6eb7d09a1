// A habit that rose or fell sharply, as a curve of its own.

import { h } from "base/dom";
import { number, percent, stepsText } from "base/format";
import { link } from "base/route";
import { curvesFigure, whenInView } from "charts/curves";
import { colour } from "charts/looks";
import { Plot } from "charts/plot";
import { withName } from "data/runs";

export function habitCard(run, { id, title, text, rule, curve: { of, points } }) {
  const examples = { run: run.index, split: rule.split, finding: id };
  const level = (point) => (of === "share" ? `${percent(point.share)} of completions` : `mean ${number(point.mean)}`);
  const line = {
    name: rule.split,
    colour: colour(run.index),
    dash: "",
    x: points.map((point) => point.last_step),
    y: points.map((point) => point[of]),
    describe: (i) =>
      `${level(points[i])} in ${stepsText(points[i].step, points[i].last_step)} (n = ${number(points[i].count)})`,
    href: (i) => link("examples", { ...examples, from: points[i].step, to: points[i].last_step }),
  };
  const plot = new Plot(`habit ${run.index} ${id}`, "low");
  const heading = h(
    "h3",
    {},
    h("a", { href: link("examples", examples) }, withName(run, title)),
    h("span.badge", {}, "changed"),
  );
  const node = h(
    "article.card.chart.habit",
    { "data-chart": `habit ${id}` },
    heading,
    plot.node,
    h("p.note", {}, text),
  );
  return whenInView(node, () =>
    plot.show(curvesFigure([line], [run], of === "share" ? { tickformat: "~%", nticks: 4 } : { nticks: 4 })),
  );
}
