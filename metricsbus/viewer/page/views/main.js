// Shows the view that the URL names, and keeps the reader's place when they come back to it.

import { failure } from "base/controls";
import { fill, h } from "base/dom";
import { here } from "base/route";
import { leavePlace, takePlace } from "base/scroll";
import { askAhead } from "data/ahead";
import { readFindings } from "data/findings";
import { readRuns, refreshOn, runs, updateAll, watchRuns } from "data/runs";
import { compare, prepareComparison } from "views/compare";
import { curves } from "views/curves";
import { example, group } from "views/example";
import { examples } from "views/examples";
import { showConnection, showHeader } from "views/header";
import { history } from "views/history";
import { overview } from "views/overview";
import { prompts } from "views/prompts";
import { slices } from "views/slices";

const VIEWS = new Map(
  Object.entries({ overview, curves, slices, examples, example, group, prompt: history, prompts, compare }),
);
const main = document.querySelector("main");
const stamps = () => runs.map((run) => run.stamp).join();
let turn = 0;

async function show() {
  const [ownTurn, stampsAtStart] = [++turn, stamps()];
  const { view, params } = here();
  main.setAttribute("aria-busy", true);
  showHeader();
  const retry = refreshOn();
  let content;
  try {
    if (!VIEWS.has(view)) throw new Error(`This page has no view called ${view}.`);
    content = await VIEWS.get(view)(params);
  } catch (error) {
    content = [failure(error), retry];
  }
  if (ownTurn !== turn) return;
  const focused = document.activeElement.getAttribute("aria-label");
  leavePlace();
  fill(main, h(`div.view-${VIEWS.has(view) ? view : "unknown"}`, {}, content));
  [...main.querySelectorAll("input, select")]
    .find((node) => focused && node.ariaLabel === focused)
    ?.focus({ preventScroll: true });
  takePlace();
  main.setAttribute("aria-busy", false);
  if (stamps() !== stampsAtStart) updateAll();
  readFindings();
}

/** The first view of the other tabs. */
async function prepareTabs() {
  const run = runs.find((each) => each.tables.includes("examples"))?.index;
  if (run == null) return;
  askAhead("examples", { run, table: "examples", sort: "step", descending: true, limit: 0 });
  const table = await askAhead("table", { run, table: "examples" });
  if (table?.splits.length) askAhead("prompt_map", { run, split: table.splits[0] });
  prepareComparison();
}

try {
  await readRuns();
  for (const event of ["hashchange", "refresh"]) addEventListener(event, show);
  await show();
  watchRuns(showConnection, readFindings);
  prepareTabs();
} catch (error) {
  fill(main, failure(error)).setAttribute("aria-busy", false);
}
