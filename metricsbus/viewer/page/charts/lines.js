// Lines by step. The pointer takes the one nearest point, so a hover and a click always mean the same line and step.

import { h } from "base/dom";
import { number } from "base/format";
import { ALARM, stroke } from "charts/looks";

const MOST_TIP_LINES = 10;
const MOST_BOLD_LINES = 20;
const MOST_HEAD_START = 4;
/** Where gaps and alerts are marked, as shares of the chart's height. */
const [GAP_HEIGHT, ALERT_HEIGHT] = [0.025, 0.975];

/**
 * A line has name, colour, dash, x, y, perhaps stderr, and for its point i, describe(i) and href(i). A y of null is a
 * gap. With `band`, it has a `low` and a `high` for each point. An alert has step, name, message and href; with
 * `until`, the steps up to that one are shaded.
 */
export function linesFigure(lines, { alerts = [], smoothing = 0, yaxis = {} } = {}) {
  const steps = [...lines.flatMap((line) => [line.x[0], line.x.at(-1)]), ...alerts.map((alert) => alert.step)];
  const [first, last] = steps.length ? [Math.min(...steps), Math.max(...steps)] : [0, 1];
  const padding = (last - first) * 0.03 || 1;
  const alertMarks = marks(
    alerts.map((alert) => alert.step),
    ALERT_HEIGHT,
    { symbol: "triangle-down", size: 9, color: ALARM },
  );
  return {
    traces: [
      ...lines.flatMap((line, index) => tracesOf(line, traceName(index), smoothing, lines.length > MOST_BOLD_LINES)),
      ...(alerts.length ? [alertMarks] : []),
    ],
    layout: {
      // The range is given so that a gap at the end of a line stays in view.
      xaxis: { range: [first - padding, last + padding], ...(last - first < 7 && { dtick: 1 }) },
      yaxis,
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
      shapes: alerts.map(shapeOf),
    },
    targetAt: (pointer) => alertAt(pointer, alerts) ?? pointAt(pointer, lines),
  };
}

function shapeOf({ step, until }) {
  const whole = { x0: step, yref: "paper", y0: 0, y1: 1 };
  if (until > step)
    return { ...whole, type: "rect", x1: until, fillcolor: ALARM, opacity: 0.09, layer: "below", line: { width: 0 } };
  return { ...whole, type: "line", x1: step, line: { color: ALARM, width: 1, dash: "dot" } };
}

export const traceName = (index) => `line${index}x`;

const marks = (x, height, marker) => ({
  type: "scatter",
  mode: "markers",
  x,
  y: x.map(() => height),
  yaxis: "y2",
  marker,
});

function tracesOf(line, uid, smoothing, isCrowded) {
  const { x, y } = line;
  const isSmoothed = smoothing > 0 && y.length > 20;
  const isShort = y.length <= 40;
  const look = {
    color: line.colour,
    dash: line.dash.replace(/\d+/g, "$&px") || "solid",
    width: y.length > 500 || isCrowded ? 1.1 : 1.8,
  };
  const marker = { size: isCrowded ? 3.5 : 5, color: line.colour };
  const traces = [
    {
      type: "scatter",
      uid,
      x,
      y,
      line: look,
      marker,
      mode: isShort ? "lines+markers" : "lines",
      opacity: isSmoothed ? 0.2 : line.stock ? 0.6 : 1,
      ...(line.stderr && { error_y: { array: line.stderr, color: line.colour, thickness: 1, width: 2 } }),
    },
  ];
  if (line.band) {
    const outline = { x: [...x, ...x.toReversed()], y: [...line.band.high, ...line.band.low.toReversed()] };
    traces.push({
      type: "scatter",
      uid: `${uid}band`,
      mode: "none",
      ...outline,
      fill: "toself",
      fillcolor: line.colour,
      opacity: 0.18,
    });
  }
  if (isSmoothed)
    traces.push({
      type: "scatter",
      uid: `${uid}smooth`,
      mode: "lines",
      x,
      y: smoothed(y, smoothing),
      line: { ...look, width: 1.8 },
    });
  const gaps = x.filter((_, i) => y[i] === null);
  if (gaps.length) {
    traces.push({
      ...marks(gaps, GAP_HEIGHT, { ...marker, symbol: "x-thin", line: { color: line.colour, width: 1.2 } }),
      uid: `${uid}gaps`,
    });
    // A point between two gaps has no line to show it.
    const alone = y.flatMap((value, i) =>
      !isShort && value !== null && y[i - 1] == null && y[i + 1] == null ? [i] : [],
    );
    traces.push({
      type: "scatter",
      uid: `${uid}alone`,
      mode: "markers",
      x: alone.map((i) => x[i]),
      y: alone.map((i) => y[i]),
      marker,
    });
  }
  return traces;
}

function smoothed(values, weight) {
  let [sum, total] = [0, 0];
  return values.map((value) => {
    if (value === null) return null;
    [sum, total] = [sum * weight + value, total * weight + 1];
    return sum / total;
  });
}

function alertAt(pointer, alerts) {
  const top = pointer.height * (1 - ALERT_HEIGHT);
  const near = alerts.filter((alert) => Math.hypot(pointer.leftOf(alert.step) - pointer.left, top - pointer.top) < 6);
  if (!near.length) return null;
  return { href: near[0].href, tip: near.map((alert) => h("p", {}, h("b", {}, alert.name), " ", alert.message)) };
}

function pointAt(pointer, lines) {
  let best = null;
  for (const [lineIndex, line] of lines.entries()) {
    for (const [index, step] of line.x.entries()) {
      const left = pointer.leftOf(step);
      const top = line.y[index] === null ? pointer.height * (1 - GAP_HEIGHT) : pointer.topOf(line.y[index]);
      const isInView = left >= 0 && left <= pointer.width && top >= 0 && top <= pointer.height;
      // Without this head start, an evaluation's point could not be hit where a dense training line runs through it.
      const headStart = Math.min(MOST_HEAD_START, pointer.width / line.x.length / 2);
      const distance = Math.hypot(left - pointer.left, top - pointer.top) - headStart;
      if (isInView && (!best || distance < best.distance))
        best = { distance, line, lineIndex, index, ring: [left, top] };
    }
  }
  if (!best) return null;
  return {
    ring: best.ring,
    href: best.line.href(best.index),
    tip: tipOf(best.line, best.index, lines),
    trace: lines.length > 2 ? traceName(best.lineIndex) : null,
  };
}

/** The point under the pointer, then the lines that have a value at that very step, nearest in value first. */
function tipOf(line, index, lines) {
  const step = line.x[index];
  const others = lines
    .map((other) => [other, other.x.indexOf(step)])
    .filter(([other, i]) => other !== line && i >= 0)
    .sort(([a, i], [b, j]) => Math.abs(a.y[i] - line.y[index]) - Math.abs(b.y[j] - line.y[index]));
  const rows = [[line, index], ...others.slice(0, MOST_TIP_LINES - 1)];
  return [
    h("h4", {}, `Step ${number(step)}`),
    rows.map(([each, i]) =>
      h(
        `div.${each === line ? "taken" : ""}`,
        {},
        stroke(each),
        h("span", {}, each.name),
        h("span", {}, each.describe(i)),
      ),
    ),
    others.length >= MOST_TIP_LINES && h("p.soft", {}, `and ${others.length + 1 - MOST_TIP_LINES} more lines`),
  ];
}
