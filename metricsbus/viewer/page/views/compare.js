// Two runs, or two steps of one, paired by prompt, with the prompts that flipped side by side.

import { card, empty, failure, menu, named, notes } from "base/controls";
import { h } from "base/dom";
import { counted, number, signed } from "base/format";
import { changed, go, link, numberOf } from "base/route";
import { colour } from "charts/looks";
import { runs, shownRuns } from "data/runs";
import { ask, isLive } from "data/source";
import { folded, prose } from "reading/conversation";

const MOST_FLIPPED = 1000;
const hasExamples = (run) => run.tables.includes("examples");

/** The two runs that a URL names. Without a second run of the same method, the first is compared with itself. */
export function comparedRuns(params) {
  const suitable = shownRuns().filter(hasExamples);
  const a = runs[params.a] ?? suitable[0];
  return [a, runs[params.b] ?? suitable.find((run) => run !== a && run.method === a.method) ?? a];
}

export async function compare(params) {
  const [a, b] = comparedRuns(params);
  if (!a) return empty("A comparison needs every example, and no shown run has kept them.");
  const details = { run: a.index, other: b.index, step: numberOf(params.step_a), other_step: numberOf(params.step_b), split: params.split, limit: numberOf(params.limit) };
  const result = await ask("comparison", details).catch((error) => ({ error }));
  const [tableA, tableB] = await Promise.all([a, b].map((run) => ask("table", { run: run.index, table: "examples" })));
  const split = result.split ?? params.split;

  function side(name, run, table) {
    const choose = (settings) => go(changed({ a: a.index, b: b.index, limit: null, ...settings }));
    const steps = table.steps.filter((row) => row.split === split).map(({ step }) => [step, number(step)]);
    return [
      menu(name.toUpperCase(), runs.filter(hasExamples).map((each) => [each.index, each.name]), run.index, (index) => choose({ [name]: index, step_a: null, step_b: null })),
      isLive && steps.length > 1 && menu(`Step of ${name.toUpperCase()}`, steps, result[name]?.step ?? params[`step_${name}`], (step) => choose({ [`step_${name}`]: step })),
    ];
  }
  const splits = tableA.splits.filter((name) => tableB.splits.includes(name));
  return [
    h("div.tools", {}, side("a", a, tableA), side("b", b, tableB),
      isLive && splits.length > 1 && menu("Split", named(splits), split, (name) => go(changed({ split: name, step_a: null, step_b: null })))),
    result.error ? failure(result.error) : result.reason ? empty(result.reason) : findings(result, { a, b }, params.way ?? "better"),
  ];
}

function findings(result, sides, way) {
  const sideName = (name) => `${name.toUpperCase()}: ${sides[name].name}, step ${number(result[name].step)}`;
  const tile = (label, value, detail) => h("div.card.tile", {}, h("span.soft", {}, label), h("b", {}, value), h("span.soft", {}, detail));
  const interval = result.low == null ? "" : `95% interval ${signed(result.low)} to ${signed(result.high)}`;
  const flipped = result.flipped.filter((row) => row.better === (way === "better"));
  const hasMore = flipped.length < result[way];
  const more = Math.min(MOST_FLIPPED, flipped.length * 4);
  const ofSide = (name) => tile(sideName(name), number(result[name].mean), `${result.metric} in ${result.split}${result[name].unmatched ? `; ${counted(result[name].unmatched, "prompt")} unmatched` : ""}`);
  return [
    h("div.tiles", {}, ofSide("a"), ofSide("b"), tile(`B minus A, over ${counted(result.prompts, "prompt")}`, signed(result.difference), interval)),
    notes(result.notes),
    h("div.pair", {},
      result.slices.length > 0 && listCard("By slice, largest change first", result.slices.map((row) => (
        [sliceLink(row.slice, result, sides.b), h(row.moved ? "b" : "span", {}, signed(row.difference)), `${row.stderr == null ? "" : `± ${number(row.stderr, 2)}, `}n = ${number(row.prompts)}`]
      ))),
      result.config.length > 0 && listCard("Settings that differ", result.config.map((row) => [row.key, JSON.stringify(row.a), JSON.stringify(row.b)]))),
    h("div.chips", {}, ["better", "worse"].map((name) => h("a.chip", { "href": changed({ way: name }), "aria-current": name === way && "true" }, h("b", {}, number(result[name])), ` got ${name}`))),
    flipped.map((row) => flip(row, result, sides, sideName)),
    hasMore && h("p.more", {}, `These are the ${number(flipped.length)} largest changes. `, isLive && more > flipped.length && h("a", { href: changed({ limit: more }) }, "Show more")),
  ];
}

/** In training, each prompt is compared at a step of its own, so the link is to all steps so far. */
function sliceLink(slice, { split, b: { step } }, run) {
  const where = [["slice", "=", slice]];
  return h("a", { href: link("examples", { run: run.index, split, from: split === "train" ? null : step, to: step, where }) }, slice);
}

const listCard = (title, rows) => card(title, h("div.list", {}, rows.map((cells) => cells.map((cell) => h("span", {}, cell)))));

function flip(row, result, sides, sideName) {
  const text = (value) => (value == null ? h("span.soft", {}, "No text was kept.") : folded(value, prose(value), null));
  const answer = (name) => h("article.turn.own", { style: { "--edge": colour(sides[name].index) } }, h("div.said", {},
    h("a.heading", { href: link("prompt", { run: sides[name].index, id: row.prompt_id, split: result.split, step: result[name].step }) },
      h("span", {}, sideName(name)), h("b", {}, `mean ${result.metric} ${number(row[name].value)} →`)),
    text(row[name].answer)));
  return h("section.flip", {}, h("article.turn.given", {}, h("div.said", {}, text(row.prompt))), h("div.pair", {}, answer("a"), answer("b")));
}
