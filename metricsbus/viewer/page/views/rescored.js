// A rescored run beside its original: each completion once, with what it earns in each.

import { pager } from "base/controls";
import { h } from "base/dom";
import { counted, number } from "base/format";
import { link } from "base/route";
import { cellsOf, isReward } from "data/select";
import { ask, isLive } from "data/source";
import { facts, passage } from "reading/reader";

const isScore = (name) => isReward(name) || name === "advantage" || name === "correct";

export async function rescoredCompletions([a, b], split, params) {
  const offset = Number(params.offset) || null;
  const found = await ask("rescored", { a: [a.run.index], b: [b.run.index], split, offset });
  const tables = { a, b };
  const rowOf = (name, i) => ({ ...found[name][i], cells: cellsOf(found[name][i]) });

  function scores(name, row) {
    const title = `${name.toUpperCase()}: ${tables[name].run.name}, step ${number(row.cells.get("step"))} →`;
    return h(
      "div.card",
      {},
      h("a", { href: link("example", { ...tables[name].base, id: row.id }) }, title),
      facts(tables[name], row, null, isScore),
    );
  }
  const completion = (_, i) =>
    h(
      "section.rescored",
      {},
      ["prompt", "completion"].map((name) => passage(rowOf("b", i), name, {})),
      h("div.pair", {}, scores("a", rowOf("a", i)), scores("b", rowOf("b", i))),
    );
  return [
    h(
      "div.tools",
      {},
      h("b", { role: "status" }, `The same ${counted(found.total, "completion")} of ${split}, at all steps`),
      h(
        "span.soft",
        {},
        `${number(found.changed)} earn another reward. The advantage changes sign for ${number(found.reversed)}. The largest change in advantage is first.`,
      ),
      isLive && pager(Number(params.offset ?? 0), found.page, found.total),
    ),
    found.a.map(completion),
    !isLive && found.total > found.a.length && h("p.more", {}, `This file holds the first ${number(found.a.length)}.`),
  ];
}
