// Rows as a table. A click on a heading sorts, and a click on a row opens it.

import { h } from "base/dom";
import { cellText } from "base/format";
import { changed, go } from "base/route";
import { excerpt, hasMatch } from "base/text";
import { isReward, TEXTS } from "data/select";

const FIRST = ["step", "split", ...TEXTS, "reward", "margin", "correct", "advantage", "length"];
const LAST = ["group", "dataset_row", "prompt_id"];
const UNLISTED = ["evaluation", "rescored_from"];
const rank = (name) => (FIRST.includes(name) ? FIRST.indexOf(name) : FIRST.length + 1 + LAST.indexOf(name));

/** A number or a short text. NaN and inf stand out, and right and wrong have their colours. */
export function shownValue(name, cell, search) {
  // TRL makes no difference between the two. One function's None is often meant, so only the total stands out.
  if (cell == null && isReward(name)) return h(`span.${name === "reward" ? "broken" : "soft"}`, {}, "None or NaN");
  if (name === "correct" && typeof cell === "boolean")
    return h(`span.outcome.${cell ? "right" : "wrong"}`, {}, cell ? "right" : "wrong");
  if (typeof cell === "number")
    return h(`span.${Number.isFinite(cell) ? "" : "broken"}`, { title: cell }, cellText(cell));
  return excerpt(cellText(cell), search);
}

export function sheet(table, rows, query, search, linkTo) {
  const columns = table.columns
    .filter(({ name }) => !UNLISTED.includes(name) && (isReward(name) || rows.some((row) => row.cells.has(name))))
    .sort((a, b) => rank(a.name) - rank(b.name));
  const isLong = (name) => TEXTS.includes(name) || rows.some((row) => row.cells.get(name)?.length > 40);
  const classes = new Map(
    columns.map(({ name, kind }) => [name, isLong(name) ? "long" : kind === "text" ? "" : "number"]),
  );

  function heading({ name }) {
    const order = query.sort !== name ? null : query.descending ? "descending" : "ascending";
    const href = changed({ sort: name, order: order === "ascending" ? "descending" : null, offset: null });
    return h(`th.${classes.get(name)}`, { "aria-sort": order }, h("a", { href }, name));
  }

  function cell(row, name, href) {
    const value = row.cells.get(name);
    const shownSearch =
      search && typeof value === "string" && hasMatch(value, search) && query.within.includes(name) ? search : null;
    if (name === "step") return h("td.number", {}, h("a", { href, "aria-label": "Open this row" }, cellText(value)));
    return h(`td.${classes.get(name)}`, {}, h("div", {}, shownValue(name, value, shownSearch)));
  }

  return h(
    "div.sheet",
    {},
    h(
      "table",
      {},
      h("thead", {}, h("tr", {}, columns.map(heading))),
      h(
        "tbody",
        {},
        rows.map((row, index) => {
          const href = linkTo(row, index);
          const onclick = (event) => {
            if (getSelection().isCollapsed && !event.target.closest("a")) go(href);
          };
          return h(
            "tr",
            { onclick },
            columns.map(({ name }) => cell(row, name, href)),
          );
        }),
      ),
    ),
  );
}
