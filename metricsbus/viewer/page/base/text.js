// A run's text, with the matches of a search marked.

import { h } from "base/dom";

export const literal = (text) => text.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");

/** `search` is text, in which case is ignored, or a global RegExp. */
function matchesIn(text, search) {
  if (!search) return [];
  const pattern = search instanceof RegExp ? search : new RegExp(literal(search), "giu");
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
    const takeUpTo = (stop) => whole.slice(position, (position = Math.max(position, Math.min(stop, end))));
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
export function excerpt(text, search, size = 200) {
  const whole = (start, stop) => text.slice(start, stop).replace(/^[\udc00-\udfff]|[\ud800-\udbff]$/gu, "");
  if (text.length <= size) return marked(text, search);
  const [match] = matchesIn(text, search);
  if (!match) return [whole(0, size * 0.4), h("span.soft", {}, " … "), whole(-size * 0.6)];
  const start = Math.max(0, match[0] - size / 4);
  const stop = Math.max(start + size, match[1]);
  return [start > 0 && "…", marked(whole(start, stop), search), stop < text.length && "…"];
}
