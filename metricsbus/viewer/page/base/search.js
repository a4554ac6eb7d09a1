// What a search matches: the text as typed, or as it was stored before the page laid it out.
// viewer/search.py builds the same pattern, and says why.

import { cached } from "base/dom";

const SPACE = String.raw`(?:[ \t\r\n]|\\n)`;
const BETWEEN_FIELDS = String.raw`" *: *"?|"? *,[ \n]*"`;

export const literal = (text) => text.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");

/** A character as a JSON string has it, in ASCII. */
function escaped(character) {
  const hex = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(character)
    .slice(1, -1)
    .replace(/[^ -~]/g, hex);
}

function spelled(text) {
  const pattern = (piece) => {
    if (piece[0] === " ") return `(?:${SPACE}{${piece.length},}|${BETWEEN_FIELDS})`;
    return escaped(piece) === piece ? literal(piece) : `(?:${literal(piece)}|${literal(escaped(piece))})`;
  };
  return (text.match(/ {1,100}|[^ ]/gu) ?? []).map(pattern).join("");
}

const patterns = new Map();

/** Each cell of a table asks for it, so it is built once. */
export const searchPattern = (text, flags = "") => cached(patterns, `${flags} ${text}`, () => built(text, flags));

function built(text, flags) {
  const pieces = /["[{]/.test(text) ? text.split(/ *([[\]{}:,]) */).filter(Boolean) : [text];
  return new RegExp(pieces.map(spelled).join(`(?:${SPACE}+|${BETWEEN_FIELDS})?`), `iu${flags}`);
}
