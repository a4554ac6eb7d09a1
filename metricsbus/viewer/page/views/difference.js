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
const listCard = (title, rows) =>
  card(
    title,
    h(
      "div.list",
      { style: { "--columns": rows[0].length - 1 } },
      rows.map((cells) => cells.map((cell) => h("span", {}, cell))),
    ),
  );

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
      `${name.toUpperCase()}: ${sides[name].map((run) => run.name).join(", ")}, step ${number(step)}`,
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
    `${row.stderr == null ? "" : `± ${number(row.stderr, 2)}, `}n = ${number(row.prompts)}`,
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
      "div.pair",
      {},
      result.rewards.length > 1 && rewardsCard(result.rewards, metrics),
      sidesChart(sides, result.split, result.metric),
      result.slices.length > 0 && listCard("By slice, largest change first", result.slices.map(sliceRow)),
      result.config.length > 0 &&
        listCard(
          "Settings that differ",
          result.config.map((row) => [row.key, JSON.stringify(row.a), JSON.stringify(row.b)]),
        ),
    ),
  ];
}

function rewardsCard(rewards, metrics) {
  const heading = ["", "A", "B", "B minus A", "95% interval"].map((text) => h("span.soft", {}, text));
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
  const node = listCard("The total, and each reward before its weight", [heading, ...rows]);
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
          h("b", {}, `mean ${metric} ${number(value)} →`),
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
