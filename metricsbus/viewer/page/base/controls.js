// The controls that several views share.

import { h } from "base/dom";
import { number } from "base/format";
import { changed } from "base/route";

/** `entries` are [value, text]. */
export function menu(label, entries, chosen, onChoose) {
  const options = entries.map(([value, text]) => h("option", { selected: String(value) === String(chosen) }, text));
  const onchange = (event) => onChoose(entries[event.target.selectedIndex][0]);
  return h("label.field", {}, h("span", {}, label), h("select", { onchange, "aria-label": label }, options));
}

export const named = (names) => names.map((name) => [name, name]);

export function pager(offset, size, total) {
  if (total <= size) return null;
  const turn = (text, start, possible) => h("a.button", { href: possible && changed({ offset: start || null }) }, text);
  return h(
    "nav.pager",
    {},
    h("span.soft", {}, `${number(offset + 1)} to ${number(Math.min(offset + size, total))} of ${number(total)}`),
    turn("Previous", Math.max(0, offset - size), offset > 0),
    turn("Next", offset + size, offset + size < total),
  );
}

export const empty = (...text) => h("p.empty", {}, text);
export const notes = (sentences) => sentences.length > 0 && h("p.note", {}, sentences.join(" "));
export const failure = (error) => h("p.failure", { role: "alert" }, error.message);
export const card = (title, ...children) => h("section.card", {}, h("h3", {}, title), children);
export const bar = (share, colour) =>
  h("span.bar", {}, h("i", { style: { width: `${100 * share}%`, background: colour } }));
