// The runs on the page, kept up to date while they train.

import { h } from "base/dom";
import { here, refresh } from "base/route";
import { ask, isLive } from "data/source";

const [POLL_MILLISECONDS, LONGEST_REST_MILLISECONDS] = [2000, 30000];

/** Each has its index, name, charts, alerts and notes; see RunData.summary in viewer/run_data.py. data/findings adds `findings`. */
export const runs = [];

export const hiddenRuns = () => here().params.hide?.split(",").map(Number) ?? [];
export const shownRuns = () => runs.filter((run) => !hiddenRuns().includes(run.index));
export const withName = (run, text) => (runs.length > 1 ? `${run.name} · ${text}` : text);

/** The run that the URL names, or else the first shown one that suits the view. */
export function chosenRun(param, suits = () => true) {
  if (param != null && !runs[param]) throw new Error(`This page has no run number ${param}.`);
  return runs[param] ?? shownRuns().find(suits) ?? runs.find(suits) ?? runs[0];
}

/** Reads the runs that have changed, and says whether any has. */
export async function readRuns() {
  const stamps = await ask("runs");
  const due = stamps.flatMap((stamp, index) => (runs[index]?.stamp === stamp ? [] : [index]));
  const summaries = await Promise.all(due.map((run) => ask("summary", { run })));
  for (const [i, index] of due.entries()) {
    runs[index] = Object.assign(runs[index] ?? {}, summaries[i], { index, stamp: stamps[index] });
  }
  return due.length > 0;
}

const updates = new WeakMap();

/** Calls `update` whenever a run has grown or a setting has changed, for as long as `node` is on the page. */
export function follow(node, update) {
  updates.set(node, update);
  node.dataset.follows = "";
  return node;
}

export const updateAll = () =>
  Promise.all([...document.querySelectorAll("[data-follows]")].map((node) => updates.get(node)()));

/** An empty node that builds the view again once `stateOf` gives something else. By default, once any run changes. */
export function refreshOn(stateOf = () => runs.map((run) => run.stamp)) {
  const first = JSON.stringify(stateOf());
  return follow(h("span", { hidden: true }), () => JSON.stringify(stateOf()) !== first && refresh());
}

/** A long run is slow to read, so the rests grow with it: the server may share its machine with the training. */
export async function watchRuns(onState, onChange) {
  let rest = 0;
  while (isLive) {
    await new Promise((resolve) => setTimeout(resolve, Math.max(POLL_MILLISECONDS, rest)));
    if (document.hidden) continue;
    const started = performance.now();
    try {
      if (await readRuns()) {
        onChange();
        await updateAll();
      }
      onState(null);
    } catch (error) {
      onState(error);
    }
    rest = Math.min(LONGEST_REST_MILLISECONDS, 3 * (performance.now() - started));
  }
}
