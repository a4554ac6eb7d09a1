// Filters, sorts and counts the rows that a report holds. The server does the same in SQL, in viewer/query.py.

import { grouped } from "base/dom";
import { searchPattern } from "base/search";

export const TEXTS = ["prompt", "completion", "chosen", "rejected"];

/** A row's cells as a Map. JSON has no NaN or inf, so they travel as {"number": "NaN"}. */
export function cellsOf(row) {
  return new Map(Object.entries(row.cells).map(([name, cell]) => [name, cell?.number ? Number(cell.number) : cell]));
}

export const isReward = (name) => name === "reward" || name.startsWith("rewards/");

const includes = (cell, text) => typeof cell === "string" && searchPattern(text).test(cell);
/** A column of mixed types is text, and its numbers still compare as numbers. */
const asNumber = (cell) => (cell == null || String(cell).trim() === "" ? NaN : Number(cell));
const equals = (cell, value) => (typeof cell === "number" ? cell === asNumber(value) : String(cell) === String(value));

const TESTS = {
  "=": (cell, value) => cell != null && equals(cell, value),
  "≠": (cell, value) => cell != null && !equals(cell, value),
  "<": (cell, value) => asNumber(cell) < Number(value),
  "≤": (cell, value) => asNumber(cell) <= Number(value),
  ">": (cell, value) => asNumber(cell) > Number(value),
  "≥": (cell, value) => asNumber(cell) >= Number(value),
  contains: includes,
  "is none of": (cell, values) => cell != null && !values.includes(String(cell)),
  "is missing": (cell) => cell == null,
  // A reward that was NaN is stored as missing.
  "is not finite": (cell, _, name) => (typeof cell === "number" || isReward(name)) && !Number.isFinite(cell),
};

export function matching(rows, { id, where = [], search, within = [], finding }) {
  return rows.filter(
    (row) =>
      (id == null || row.id === id) &&
      (finding == null || row.findings?.includes(finding)) &&
      where.every(([name, test, value]) => TESTS[test](row.values.get(name), value, name)) &&
      (!search || within.some((name) => includes(row.values.get(name), search))),
  );
}

/** The TEXTS sort as written. Elsewhere numbers come before text, NaN is the largest number, and empty cells are last in either direction. */
export function sorted(rows, { sort = "step", descending }) {
  const order = (a, b) => (a < b ? -1 : a > b ? 1 : 0);
  const keyed = rows.map((row) => {
    const cell = row.values.get(sort);
    if (TEXTS.includes(sort)) return { row, missing: cell == null, kind: 0, value: cell };
    const value = asNumber(cell);
    const kind = !Number.isNaN(value) ? 0 : typeof cell === "number" ? 1 : 2;
    return { row, missing: cell == null, kind, value: kind === 2 ? String(cell).toLowerCase() : value };
  });
  const direction = descending ? -1 : 1;
  keyed.sort(
    (a, b) =>
      a.missing - b.missing ||
      direction * (a.kind - b.kind || order(a.value, b.value)) ||
      a.row.values.get("step") - b.row.values.get("step") ||
      order(a.row.id, b.row.id),
  );
  return keyed.map(({ row }) => row);
}

/** A pair is right if the model prefers its chosen side. */
function isRight(cells) {
  const margin = cells.get("margin");
  return cells.has("chosen_reward") && Number.isFinite(margin) ? margin > 0 : cells.get("correct");
}

/** For each split and step: the rows, the share of them that are right, and their mean score. */
export function tally(rows) {
  const mean = (values) => (values.length ? values.reduce((a, b) => a + b) / values.length : null);
  const numbers = (group, pick) => group.map((row) => asNumber(pick(row.values))).filter(Number.isFinite);
  return [...grouped(rows, (row) => row.pack).entries()]
    .map(([{ split, step }, group]) => ({
      split,
      step,
      count: group.length,
      right: mean(numbers(group, isRight)),
      score: mean(numbers(group, (cells) => cells.get("reward") ?? cells.get("margin") ?? cells.get("loss"))),
    }))
    .sort((a, b) => a.step - b.step || (a.split < b.split ? -1 : 1));
}
