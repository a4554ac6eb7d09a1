// The choice of what to compare: two runs, two steps of one, or two settings with their seeds.

import { empty, failure, menu, named } from "base/controls";
import { grouped, h, unique } from "base/dom";
import { counted, number } from "base/format";
import { changed, go, link, numberOf } from "base/route";
import { askAhead } from "data/ahead";
import { tableOf } from "data/examples";
import { refreshOn, runs, shownRuns } from "data/runs";
import { ask, isLive } from "data/source";
import { difference, flippedPrompts } from "views/difference";
import { rowsIn } from "views/examples";
import { newRowsNotice } from "views/news";
import { rescoredCompletions } from "views/rescored";

const hasExamples = (run) => run.tables.includes("examples");
const runsOf = (side) => side.map((index) => runs[index]);
const same = (one, other) => String(one) === String(other);

/** The shown runs as sides. A side is a list of run numbers: one run, or those that differ only in their seed. */
function shownSettings() {
  const bySetting = grouped(shownRuns().filter(hasExamples), (run) => run.setting);
  return [...bySetting.values()].map((seeds) => seeds.map((run) => run.index));
}

/** Every [A, B] of shown runs that the page can compare. */
async function possiblePairs() {
  const settings = shownSettings();
  const shown = settings.flat();
  if (!isLive) return (await ask("pairs")).filter((pair) => pair.flat().every((run) => shown.includes(run)));
  const sides = settings.flatMap((seeds) => (seeds.length > 1 ? [seeds, ...seeds.map((run) => [run])] : [seeds]));
  return sides.flatMap((a) => sides.filter((b) => same(a, b) || !b.some((run) => a.includes(run))).map((b) => [a, b]));
}

/** The pair that a URL names. By default two whole settings, or else two runs, or else a run's start and its end. */
function chosenPair(pairs, params) {
  const ofA = pairs.filter(([a]) => same(a, params.a));
  const candidates = ofA.length ? ofA : pairs;
  const isSetting = (side) => shownSettings().some((seeds) => same(seeds, side));
  const areRivals = ([a, b]) => !same(a, b) && runs[a[0]].method === runs[b[0]].method;
  return (
    ofA.find(([, b]) => same(b, params.b)) ??
    candidates.find((pair) => areRivals(pair) && pair.every(isSetting)) ??
    candidates.find(areRivals) ??
    candidates.find(([a, b]) => same(a, b)) ??
    candidates[0]
  );
}

function questionOf([a, b], choices, params) {
  const offered = (list, wanted) => list.find((name) => name === wanted);
  return {
    a,
    b,
    split: offered(choices.splits, params.split) ?? choices.splits[0],
    metric: offered(choices.metrics, params.metric) ?? choices.metric,
    step_a: numberOf(params.step_a),
    step_b: numberOf(params.step_b),
    limit: numberOf(params.limit),
  };
}

export async function prepareComparison() {
  const pair = isLive && chosenPair(await possiblePairs(), {});
  const choices = pair && (await askAhead("choices", { a: pair[0], b: pair[1] }));
  if (!choices) return;
  askAhead("comparison", questionOf(pair, choices, {}));
  if (choices.areSameCompletions) askAhead("rescored", { a: pair[0], b: pair[1], split: choices.splits[0] });
}

export async function compare(params) {
  const pairs = await possiblePairs();
  const pair = chosenPair(pairs, params);
  const onNewRun = refreshOn(() => runs.map(hasExamples));
  if (!pair) return [empty("A comparison needs every example, and no shown run has any so far."), onNewRun];
  const sides = { a: runsOf(pair[0]), b: runsOf(pair[1]) };
  const choices = await ask("choices", { a: pair[0], b: pair[1] });
  const question = questionOf(pair, choices, params);
  const tables = await Promise.all(unique(pair.flat()).map((run) => tableOf({ run, table: "examples" })));
  const result = await ask("comparison", question).catch((error) => ({ error }));
  const hasFailed = Boolean(result.error ?? result.reason);
  const countIn = (table) => rowsIn(table, { splits: hasFailed ? null : [question.split] }).count;
  const details =
    choices.areSameCompletions && question.split
      ? await rescoredCompletions(tables, question.split, params).catch(failure)
      : !hasFailed && flippedPrompts(result, sides, params.way ?? "better");
  return [
    h(
      "div.tools",
      {},
      menus(pairs, question, choices, tables, result),
      newRowsNotice(tables, countIn, { atOnce: hasFailed }),
    ),
    result.error
      ? failure(result.error)
      : result.reason
        ? empty(result.reason)
        : difference(result, sides, choices.metrics),
    details,
    onNewRun,
  ];
}

function menus(pairs, question, choices, tables, result) {
  const { a, b, split, metric } = question;
  const label = (side) =>
    runsOf(side)
      .map((run) => run.name)
      .join(", ") + (side.length > 1 ? ` (${counted(side.length, "seed")})` : "");
  const entries = (sides) => [...new Map(sides.map((side) => [String(side), label(side)]))];
  const chooseSides = (sides) => go(link("compare", { a: String(a), b: String(b), split, metric, ...sides }));
  const choose = (settings) => go(changed({ a: String(a), b: String(b), limit: null, offset: null, ...settings }));

  function stepMenu(name, side) {
    const own = tables.filter((table) => side.includes(table.run.index));
    const [first, ...others] = own.map(
      (table) => new Set(table.steps.filter((row) => row.split === split).map((row) => row.step)),
    );
    const common = [...first].filter((step) => others.every((other) => other.has(step)));
    const chosen = result[name]?.step ?? question[`step_${name}`] ?? common.at(-1);
    const listed = unique([...common, chosen]).sort((one, other) => one - other);
    return (
      isLive &&
      listed.length > 1 &&
      menu(
        `Step of ${name.toUpperCase()}`,
        listed.map((step) => [step, number(step)]),
        chosen,
        (step) => choose({ [`step_${name}`]: step }),
      )
    );
  }
  return [
    menu("A", entries(pairs.map(([side]) => side)), a, (side) => chooseSides({ a: side })),
    stepMenu("a", a),
    menu("B", entries(pairs.filter(([side]) => same(side, a)).map(([, side]) => side)), b, (side) =>
      chooseSides({ b: side }),
    ),
    stepMenu("b", b),
    choices.splits.length > 1 &&
      menu("Split", named(choices.splits), split, (name) => choose({ split: name, step_a: null, step_b: null })),
    choices.metrics.length > 0 &&
      menu("Metric", [...(metric ? [] : [["", "choose one"]]), ...named(choices.metrics)], metric ?? "", (name) =>
        choose({ metric: name }),
      ),
  ];
}
