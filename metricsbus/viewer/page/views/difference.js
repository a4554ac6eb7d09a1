// How two sides differ: in one metric, in correctness and each reward, by slice, and prompt by prompt.

import { card, notes } from "base/controls";
import { h } from "base/dom";
import { counted, number, signed } from "base/format";
import { changed, link } from "base/route";
import { colour } from "charts/looks";
import { sidesChart } from "charts/sides";
import { isLive } from "data/source";
import { folded, prose } from "reading/conversation";

const MOST_FLIPPED = 1000;

const bounds = ({ low, high }) => (low == null ? "" : `${signed(low)} to ${signed(high)}`);
function listCard(title, headings, rows) {
  const cells = [
    ...headings.map((text) => h("span.soft", {}, text)),
    ...rows.flat().map((cell) => h("span", {}, cell)),
  ];
  return card(title, h("div.list", { style: { "--columns": headings.length - 1 } }, cells));
}

/** Notes call a side's seeds A1, A2 and so on. */
const runNames = (name, side) =>
  side.map((run, i) => (side.length > 1 ? `${run.name} (${name.toUpperCase()}${i + 1})` : run.name)).join(", ");

/** `metrics` are those that the reader may turn to. */
export function difference(result, sides, metrics) {
  const tile = (label, value, detail) =>
    h("div.card.tile", {}, h("span.soft", {}, label), h("b", {}, value), h("span.soft", {}, detail));
  function ofSide(name) {
    const { step, mean, unmatched, runs } = result[name];
    const details = [
      `${result.metric} in ${result.split}`,
      runs.length > 1 && `the mean of ${runs.map((run) => number(run.mean, 3)).join(", ")}`,
      unmatched > 0 && `${counted(unmatched, "prompt")} unmatched`,
    ];
    return tile(
      `${name.toUpperCase()}: ${runNames(name, sides[name])}, step ${number(step)}`,
      number(mean),
      details.filter(Boolean).join("; "),
    );
  }
  const interval =
    result.low != null &&
    `95% interval ${bounds(result)}${result.low <= 0 && result.high >= 0 ? ", which includes 0" : ""}`;
  const sliceRow = (row) => [
    sliceLink(row.slice, result, sides.b[0]),
    h(row.moved ? "b" : "span", {}, signed(row.difference)),
    bounds(row),
    number(row.prompts),
  ];
  return [
    result.warnings.map((warning) => h("p.warning", {}, warning)),
    h(
      "div.tiles",
      {},
      ofSide("a"),
      ofSide("b"),
      tile(`B minus A, over ${counted(result.prompts, "prompt")}`, signed(result.difference), interval),
    ),
    notes(result.notes.filter((note) => !result.warnings.includes(note))),
    h(
      "div.pair.wide",
      {},
      result.rewards.length > 1 && rewardsCard(result.rewards, metrics),
      sidesChart(sides, result.split, result.metric),
      result.slices.length > 0 &&
        listCard(
          "By slice. Those in bold moved by more than chance.",
          ["", "B minus A", "95% interval", "prompts"],
          result.slices.map(sliceRow),
        ),
      result.config.length > 0 &&
        listCard(
          "Settings that differ",
          ["", "A", "B"],
          result.config.map((row) => [row.key, JSON.stringify(row.a), JSON.stringify(row.b)]),
        ),
    ),
  ];
}

function rewardsCard(rewards, metrics) {
  const rows = rewards.map((row) => [
    h(
      metrics.includes(row.metric) ? "a" : "span",
      { href: changed({ metric: row.metric, limit: null }) },
      row.metric === "reward" ? "total reward" : row.metric,
    ),
    number(row.a, 3),
    number(row.b, 3),
    row.difference == null
      ? ""
      : h(row.comparable && (row.low > 0 || row.high < 0) ? "b" : "span", {}, signed(row.difference)),
    row.prompts > 0 && !row.comparable ? "not comparable" : bounds(row),
  ]);
  const node = listCard(
    "The total, and each reward before its weight",
    ["", "A", "B", "B minus A", "95% interval"],
    rows,
  );
  node.classList.add("rewards");
  return node;
}

/** In training, each prompt is compared at a step of its own, so the link is to all steps so far. */
function sliceLink(slice, { split, b: { step } }, run) {
  const where = [["slice", "=", slice]];
  return h(
    "a",
    { href: link("examples", { run: run.index, split, from: split === "train" ? null : step, to: step, where }) },
    slice,
  );
}

/** A higher total is no gain where a warning doubts it, and a higher length or KL is never known to be one. */
function wordsFor({ metric, warnings }) {
  const isJudged =
    metric === "loss" || ["correct", "accuracy"].includes(metric) || (metric === "reward" && !warnings.length);
  return isJudged ? { better: "got better", worse: "got worse" } : { better: "went up", worse: "went down" };
}

export function flippedPrompts(result, sides, way) {
  const flipped = result.flipped.filter((row) => row.better === (way === "better"));
  const more = Math.min(MOST_FLIPPED, flipped.length * 4);
  const chip = ([name, words]) =>
    h(
      "a.chip",
      { href: changed({ way: name }), "aria-current": name === way && "true" },
      h("b", {}, number(result[name])),
      ` ${words}`,
    );
  return [
    h("div.chips", {}, Object.entries(wordsFor(result)).map(chip)),
    flipped.map((row) => flip(row, result.metric, sides)),
    flipped.length < result[way] &&
      h(
        "p.more",
        {},
        `These are the ${number(flipped.length)} largest changes. `,
        isLive && more > flipped.length && h("a", { href: changed({ limit: more }) }, "Show more"),
      ),
  ];
}

function flip(row, metric, sides) {
  const text = (value) => (value == null ? h("span.soft", {}, "No text was kept.") : folded(value, prose(value), null));
  function answer(name) {
    const { example_id: id, step, value, owner } = row[name];
    const run = sides[name][owner];
    return h(
      "article.turn.own",
      { style: { "--edge": colour(sides[name][0].index) } },
      h(
        "div.said",
        {},
        h(
          "a.heading",
          { href: link("example", { run: run.index, id }) },
          h("span", {}, `${name.toUpperCase()}: ${run.name}, step ${number(step)}`),
          h("b", {}, `mean ${metric}${sides[name].length > 1 ? " of all seeds" : ""} ${number(value)} →`),
        ),
        text(row[name].answer),
      ),
    );
  }
  return h(
    "section.flip",
    {},
    h("article.turn.given", {}, h("div.said", {}, text(row.prompt))),
    h("div.pair", {}, answer("a"), answer("b")),
  );
}
