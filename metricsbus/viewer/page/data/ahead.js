// Has the server work out what the reader is likely to open next, one answer at a time.

import { ask, isLive } from "data/source";

const FIRST_CHARTS_MILLISECONDS = 1000;

/** Work in the background waits for this, so that it does not slow the first charts. */
export const afterFirstCharts = new Promise((resolve) => {
  addEventListener("load", () => setTimeout(resolve, isLive ? FIRST_CHARTS_MILLISECONDS : 0));
});

const asked = new Set();
let queue = afterFirstCharts;

/** Each question is asked ahead only once. If it fails, the answer is null, and the click that needs it will say why. */
export function askAhead(question, details) {
  const key = JSON.stringify([question, details]);
  if (!isLive || asked.has(key)) return null;
  asked.add(key);
  queue = queue.then(() => ask(question, details, true)).catch(() => null);
  return queue;
}
