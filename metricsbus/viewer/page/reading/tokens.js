// A completion's tokens, coloured on fixed scales so that steps compare.

import { h } from "base/dom";
import { markedPieces } from "base/text";
import { SCALES } from "data/scales";

/** The scores that some token views have, as [name, label]. */
export const scoresIn = (views) =>
  Object.entries(SCALES)
    .filter(([name]) => views.some((view) => view[name]))
    .map(([name, [label]]) => [name, label]);

export function scaleKey(score) {
  const [, bounds, colours] = SCALES[score];
  const ranges = [`< ${bounds[0]}`, ...bounds.map((bound) => `≥ ${bound}`)];
  return h(
    "span.scale",
    {},
    ranges.map((text, i) => h("span", { style: { background: colours[i] } }, text)),
  );
}

export function colouredTokens(view, score, search) {
  const [, bounds, colours] = SCALES[score];
  const pieces = markedPieces(view.text, search);
  return h(
    "div.prose.tokens",
    {},
    pieces.map((parts, i) => {
      if (view.environment?.[i]) return h("span.environment", { title: "Not written by the model" }, parts);
      const known = Object.entries(SCALES).filter(([name]) => view[name]?.[i] != null);
      const value = view[score]?.[i];
      return h(
        "span",
        {
          title: known.map(([name, [label]]) => `${label} ${view[name][i]}`).join("\n"),
          style: value == null ? {} : { background: colours[bounds.filter((bound) => value >= bound).length] },
        },
        parts,
      );
    }),
  );
}
