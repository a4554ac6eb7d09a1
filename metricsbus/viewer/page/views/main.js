// Shows the view that the URL names, and keeps the reader's place when they come back to it.

import { failure } from "base/controls";
import { fill, h } from "base/dom";
import { here } from "base/route";
import { askAhead } from "data/ahead";
import { readRuns, watchRuns } from "data/runs";
import { compare, comparedRuns } from "views/compare";
import { curves } from "views/curves";
import { example, group } from "views/example";
import { examples } from "views/examples";
import { showConnection, showHeader } from "views/header";
import { history as promptHistory } from "views/history";
import { overview } from "views/overview";
import { prompts } from "views/prompts";
import { slices } from "views/slices";

const VIEWS = new Map(Object.entries({ overview, curves, slices, examples, example, group, prompt: promptHistory, prompts, compare }));
const main = document.querySelector("main");

/** How far each entry of the browser's history was scrolled. */
const scrolled = new Map();
let shownEntry = null;
let turn = 0;

async function show() {
  const ownTurn = ++turn;
  if (shownEntry) scrolled.set(shownEntry, scrollY);
  if (!history.state) history.replaceState(`${Date.now()} ${turn}`, "");
  const { view, params } = here();
  main.setAttribute("aria-busy", true);
  showHeader();
  let content;
  try {
    if (!VIEWS.has(view)) throw new Error(`This page has no view called ${view}.`);
    content = await VIEWS.get(view)(params);
  } catch (error) {
    content = failure(error);
  }
  if (ownTurn !== turn) return;
  const focused = document.activeElement.getAttribute("aria-label");
  fill(main, h(`div.view-${VIEWS.has(view) ? view : "unknown"}`, {}, content));
  [...main.querySelectorAll("input, select")].find((node) => focused && node.ariaLabel === focused)?.focus({ preventScroll: true });
  shownEntry = history.state;
  scrollTo(0, scrolled.get(shownEntry) ?? 0);
  if (!scrolled.has(shownEntry)) main.querySelector(".view-example mark, .picked")?.scrollIntoView({ block: "center" });
  main.setAttribute("aria-busy", false);
}

/** The first view of the other tabs. */
async function prepareTabs() {
  const [a, b] = comparedRuns({});
  if (!a) return;
  askAhead("examples", { run: a.index, table: "examples", sort: "step", descending: true, limit: 0 });
  const table = await askAhead("table", { run: a.index, table: "examples" });
  if (table?.splits.length) askAhead("prompt_map", { run: a.index, split: table.splits[0] });
  askAhead("comparison", { run: a.index, other: b.index });
}

try {
  history.scrollRestoration = "manual";
  await readRuns();
  addEventListener("hashchange", show);
  await show();
  watchRuns(showConnection);
  prepareTabs();
} catch (error) {
  fill(main, failure(error)).setAttribute("aria-busy", false);
}
