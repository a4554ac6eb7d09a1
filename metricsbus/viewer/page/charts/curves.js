// The logged values of one key as lines, and the card that shows them.

import { failure, notes } from "base/controls";
import { cached, fill, h, unique } from "base/dom";
import { number } from "base/format";
import { here, link } from "base/route";
import { linesFigure, traceName } from "charts/lines";
import { colour, dash, STOCK_DASH, stroke } from "charts/looks";
import { Plot } from "charts/plot";
import { alertLink, behind, problemLink } from "data/examples";
import { alertsOf, problemsOf } from "data/findings";
import { follow, runs, shownRuns, withName } from "data/runs";
import { ask } from "data/source";

/** For each chart, the names of the lines that the reader has switched off. */
const switchedOff = new Map();

/** One answer to "curves" as a line. `where` narrows its examples, as a slice does. */
export function lineOf(run, series, where = []) {
  const { x, y, n, stderr, exactness, evaluation } = series;
  const showsCounts = Boolean(here().params.counts);
  return {
    ...series,
    run,
    y: showsCounts ? n : y,
    stderr: showsCounts ? null : stderr,
    describe(i) {
      const value = number(y[i], 6) + (stderr?.[i] == null ? "" : ` ± ${number(stderr[i], 3)}`);
      return `${value} (n = ${n[i] === null ? "unknown" : number(n[i])}, ${exactness[i] ?? exactness[0]})`;
    },
    href(i) {
      const ofEvaluation = evaluation?.[i] == null ? [] : [["evaluation", "=", evaluation[i]]];
      return link("examples", behind(run, series.split, x[i], [...where, ...ofEvaluation]));
    },
  };
}

export function curvesFigure(lines, ofRuns, yaxis = {}) {
  const alerts = ofRuns.flatMap((run) => [
    ...problemsOf(run).map((problem) => ({
      step: problem.step,
      until: problem.until ?? run.lastStep,
      name: withName(run, problem.name),
      message: problem.message,
      href: problemLink(run, problem),
    })),
    ...alertsOf(run).map((alert) => ({
      step: alert.logged,
      name: withName(run, alert.name),
      message: alert.message,
      href: alertLink(run, alert),
    })),
  ]);
  const { counts, smooth } = here().params;
  return linesFigure(lines, { alerts, yaxis, smoothing: counts ? 0 : Number(smooth ?? 0) });
}

export function badges(lines) {
  const kinds = unique(lines.filter((line) => !line.stock).flatMap((line) => line.exactness)).sort();
  return kinds.map((kind) => h("span.badge", { "data-kind": kind }, kind));
}

export const thinningNotes = (lines) => notes(unique(lines.flatMap((line) => line.note ?? [])));

async function linesOf(run, key) {
  const splits = unique(["train", ...runs.flatMap((each) => each.charts.flatMap((chart) => chart.splits))]);
  const found = await ask("curves", { run: run.index, key });
  return found
    .toSorted((a, b) => splits.indexOf(a.split) - splits.indexOf(b.split))
    .map((series) => {
      const split = splits.indexOf(series.split);
      const [colourIndex, dashIndex] = runs.length > 1 ? [run.index, split] : [split, 0];
      return {
        ...lineOf(run, series),
        name: withName(run, series.stock ? `${series.split} · stock` : series.split),
        colour: colour(colourIndex),
        dash: series.stock ? STOCK_DASH : dash(dashIndex),
      };
    });
}

/** A line's last value, with its step if the run has gone further. A key that is no longer logged has none. */
function latestValue({ run, split, x, y, n }) {
  const [step, count] = [x.at(-1), n.at(-1)];
  const lastLog = split === "train" ? run.windowEnds.at(-1) : run.lastEvaluations[split];
  if (step < lastLog || (step === 0 && run.lastStep > 0))
    return [h("b"), h("span", {}, `no value after step ${number(step)}`)];
  const details = [step < run.lastStep && `step ${number(step)}`, count !== null && `n = ${number(count)}`];
  return [h("b", {}, number(y.at(-1))), h("span", {}, details.filter(Boolean).join(", "))];
}

/** A card that is filled when it comes into view. */
export function curveCard(key) {
  const id = `${here().view} ${key}`;
  const [plot, off] = [new Plot(id), cached(switchedOff, id, () => new Set())];
  const [marks, legend, remarks] = [h("span"), h("div.legend"), h("div")];
  const node = h(
    "article.card.chart",
    { "data-chart": key },
    h("h3", {}, h("span", {}, key), marks),
    plot.node,
    legend,
    remarks,
  );

  function draw(lines, ofRuns) {
    const drawn = lines.filter((line) => !off.has(line.name));
    plot.node.classList.toggle("crowded", lines.length > 8);
    fill(marks, badges(lines));
    fill(remarks, thinningNotes(lines));
    fill(
      legend,
      lines.map((line) =>
        h(
          "button",
          {
            title: `At step ${line.x.at(-1)}. Click to hide or show.`,
            "aria-pressed": String(!off.has(line.name)),
            onmouseenter: () => plot.emphasise(traceName(drawn.indexOf(line))),
            onmouseleave: () => plot.emphasise(null),
            onclick: () => {
              if (!off.delete(line.name)) off.add(line.name);
              draw(lines, ofRuns);
            },
          },
          stroke(line),
          h("span", {}, line.name),
          latestValue(line),
        ),
      ),
    );
    return plot.show(curvesFigure(drawn, ofRuns));
  }

  return whenInView(node, async () => {
    const ofRuns = shownRuns().filter((run) => run.charts.some((chart) => chart.key === key));
    await draw((await Promise.all(ofRuns.map((run) => linesOf(run, key)))).flat(), ofRuns);
  });
}

/** Calls `update` once `node` is in view, and again, while in view, after each change of the runs. */
export function whenInView(node, update) {
  let [isInView, isDue] = [false, true];
  async function catchUp() {
    if (!isInView || !isDue) return;
    isDue = false;
    try {
      await update();
      node.querySelector(".failure")?.remove();
      node.dataset.drawn = "";
    } catch (error) {
      if (!node.querySelector(".failure")) node.append(failure(error));
    }
  }
  new IntersectionObserver((changes) => {
    isInView = changes.at(-1).isIntersecting;
    catchUp();
  }).observe(node);
  return follow(node, () => {
    isDue = true;
    return catchUp();
  });
}
