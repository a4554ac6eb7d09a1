// A look of its own for each line.

import { svg } from "base/dom";

// Mid tones, which read on a light page and on a dark one.
const COLOURS = [
  "#3b74e8",
  "#e8821e",
  "#1fa574",
  "#a259d9",
  "#e04a86",
  "#14a9c4",
  "#a3a312",
  "#9c6b43",
  "#7b8698",
  "#5b4fd6",
];
const DASHES = ["", "6,4", "2,3", "9,3,2,3", "12,5", "9,3,2,3,2,3"];

export const ALARM = "#e0483e";

/** Past the palette, hues go round by the golden angle, so that no two are the same and neighbours are far apart. */
export const colour = (index) =>
  COLOURS[index] ?? `hsl(${Math.round(index * 137.508) % 360}, 62%, ${40 + 11 * (index % 3)}%)`;
export const dash = (index) => DASHES[index % DASHES.length];
export const STOCK_DASH = "1,4";

export function stroke(line) {
  const look = { stroke: line.colour, "stroke-width": 2.5, "stroke-dasharray": line.dash || "none" };
  return svg("svg", { class: "stroke", width: 24, height: 8 }, svg("line", { x1: 0, x2: 24, y1: 4, y2: 4, ...look }));
}

/** A line's course at the size of a word, on the scale [low, high]. */
export function sparkline(line, [low, high]) {
  const every = Math.ceil(line.x.length / 60);
  const span = line.x.at(-1) - line.x[0] || 1;
  const path = line.y.map((y, i) => {
    if (y === null || (i % every && i < line.y.length - 1)) return "";
    const move = i === 0 || line.y[i - 1] === null ? "M" : "L";
    return `${move}${2 + (68 * (line.x[i] - line.x[0])) / span} ${18 - (16 * (y - low)) / (high - low || 1)}h0`;
  });
  const look = { fill: "none", stroke: line.colour, "stroke-width": 1.5, "stroke-linecap": "round" };
  return svg("svg", { width: 72, height: 20 }, svg("path", { d: path.join("").replace(/^L/, "M"), ...look }));
}
