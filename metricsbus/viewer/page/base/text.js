// A run's text, with the matches of a search marked.

import { h } from "base/dom";
import { searchPattern } from "base/search";

/** `search` is text, in which case is ignored, or a global RegExp. */
function matchesIn(text, search) {
  if (!search) return [];
  const pattern = search instanceof RegExp ? search : searchPattern(search, "g");
  return [...text.matchAll(pattern)].map((match) => [match.index, match.index + match[0].length]);
}

export const hasMatch = (text, search) => matchesIn(text, search).length > 0;

/** For each piece of one text, its strings and marks. A match may run across pieces, as it does across tokens. */
export function markedPieces(pieces, search) {
  const whole = pieces.join("");
  const matches = matchesIn(whole, search);
  let position = 0;
  let next = 0;
  return pieces.map((piece) => {
    const end = position + piece.length;
    const parts = [];
    const takeUpTo = (stop) => {
      const from = position;
      position = Math.max(from, Math.min(stop, end));
      return whole.slice(from, position);
    };
    while (next < matches.length && matches[next][0] < end) {
      const [start, stop] = matches[next];
      parts.push(takeUpTo(start), h("mark", {}, takeUpTo(stop)));
      if (stop > end) break;
      next++;
    }
    return [...parts, takeUpTo(end)];
  });
}

export const marked = (text, search) => markedPieces([text], search)[0];

/** A few lines of a text: those around its first match, or else its two ends, where questions and answers are. */
export function excerpt(whole, search, size = 200) {
  // A system message is mostly the same in every row.
  const text = hasMatch(whole, search) ? whole : whole.replace(/^system: .*?\n(?=user: )/s, "… ");
  if (text.length <= size) return marked(text, search);
  const [match] = matchesIn(text, search);
  if (!match)
    return [
      text.slice(0, edge(text, size * 0.4, -1)),
      h("span.soft", {}, " … "),
      text.slice(edge(text, text.length - size * 0.6, 1)),
    ];
  const start = edge(text, Math.max(0, match[0] - size / 4), -1);
  const stop = edge(text, Math.max(start + size, match[1]), 1);
  return [start > 0 && "…", marked(text.slice(start, stop), search), stop < text.length && "…"];
}

/** A place to cut at or just past `index`, in the direction `way`: between words if it can, and never within a character. */
function edge(text, index, way) {
  const near = Array.from({ length: 12 }, (_, i) => Math.round(index) + way * i);
  return (
    near.find((at) => at === 0 || /\s/.test(text[at] ?? " ")) ??
    near.find((at) => !/[\udc00-\udfff]/.test(text[at])) ??
    near[0]
  );
}
