// One example at the page's width, and its group side by side.

import { notes } from "base/controls";
import { h } from "base/dom";
import { counted, number } from "base/format";
import { changed, go, link } from "base/route";
import { examples, queryOf, tableOf } from "data/examples";
import { findingOf, phraseOf } from "data/findings";
import { withName } from "data/runs";
import { isLive } from "data/source";
import { colouring, facts, passage, passagesOf, sideBySide } from "reading/reader";
import { cautions } from "views/examples";

export const MOST_SIDE_BY_SIDE = 64;
/** The most that the server sends at once. */
const MOST_ROWS = 1000;

addEventListener("keydown", (event) => {
  const isPlain = !(
    event.altKey ||
    event.ctrlKey ||
    event.metaKey ||
    event.shiftKey ||
    event.target.matches("input, select")
  );
  const href =
    isPlain &&
    document.querySelector(`main[aria-busy="false"] a[data-key="${CSS.escape(event.key)}"]`)?.getAttribute("href");
  if (href) go(href);
});

async function open(params) {
  const table = await tableOf(params);
  const [row] = table.base ? (await examples({ ...table.base, id: params.id ?? "", limit: 1, whole: true })).rows : [];
  if (!row)
    throw new Error(
      isLive
        ? "The run has no such example. It may not be written yet, or a resume may have set it aside."
        : "This file does not hold that example.",
    );
  return {
    table,
    row,
    place: withName(table.run, `${row.cells.get("split")} · step ${number(row.cells.get("step"))}`),
  };
}

function historyButton(table, { cells }) {
  const params = { ...table.base, id: cells.get("prompt_id"), split: cells.get("split"), step: cells.get("step") };
  return cells.has("prompt_id") && h("a.button", { href: link("prompt", params) }, "Prompt history");
}

/** Links to the rows before and after this one in the list that it was opened from. */
async function neighbours(table, params) {
  if (params.at == null) return null;
  const offset = Math.max(0, Number(params.at) - 1);
  const rowsFrom = (limit) => examples({ ...queryOf(params, table), offset, limit });
  let { total, rows } = await rowsFrom(3);
  // Ranks write at different times, so rows of the list's own steps may have pushed this one down since.
  if (rows[params.at - offset]?.id !== params.id) ({ total, rows } = await rowsFrom(MOST_ROWS));
  const index = rows.findIndex((row) => row.id === params.id);
  if (index < 0) return null;
  const button = (text, key, i) =>
    h("a.button", { "data-key": key, href: rows[i] && changed({ id: rows[i].id, at: offset + i }) }, text);
  return h(
    "nav.pager",
    {},
    h("span.soft", {}, `${number(offset + index + 1)} of ${number(total)}`),
    button("← Previous", "ArrowLeft", index - 1),
    button("Next →", "ArrowRight", index + 1),
  );
}

export async function example(params) {
  const { table, row, place } = await open(params);
  const finding = await findingOf(table.run, params.finding);
  const { score, control } = colouring([row]);
  const options = { score, search: params.q ?? phraseOf(finding) };
  const passages = passagesOf(row).map((name) => passage(row, name, options));
  const pair = passages.filter((node) => ["chosen", "rejected"].includes(node.dataset.column));
  return [
    h(
      "div.tools",
      {},
      h("h2.title", {}, place),
      row.cells.has("group") &&
        h("a.button", { href: link("group", { ...table.base, id: row.id, q: params.q }) }, "Its group"),
      historyButton(table, row),
      control,
      await neighbours(table, params),
    ),
    facts(table, row, options.search),
    notes(passages.length ? [] : ["The run kept no text for this example."]),
    passages.map((node) => (node === pair[0] ? h("div.pair", {}, pair) : !pair.includes(node) && node)),
  ];
}

export async function group(params) {
  const { table, row, place } = await open(params);
  const where = ["evaluation", "group"].map((name) =>
    row.cells.has(name) ? [name, "=", row.cells.get(name)] : [name, "is missing", null],
  );
  const query = { ...table.base, splits: [row.cells.get("split")], where };
  const { total, rows } = await examples({ ...query, limit: MOST_SIDE_BY_SIDE, whole: true });
  const { score, control } = colouring(rows);
  const step = row.cells.get("step");
  return [
    h(
      "div.tools",
      {},
      h("h2.title", {}, `${place} · a group of ${number(total)}`),
      h("a.button", { href: link("examples", { ...table.base, split: query.splits[0], where }) }, "As a table"),
      historyButton(table, row),
      control,
    ),
    notes([
      ...cautions(table, { ...query, first_step: step, last_step: step }),
      ...(total > rows.length ? [`These are its first ${counted(rows.length, "row")}.`] : []),
    ]),
    sideBySide(table, rows, { score, search: params.q, id: row.id }),
  ];
}
