// The tabs, the runs with their ticks, and whether the server still answers.

import { fill, h, visible } from "base/dom";
import { number } from "base/format";
import { changed, go, here, link } from "base/route";
import { colour } from "charts/looks";
import { follow, hiddenRuns, runs } from "data/runs";
import { isLive } from "data/source";

const TABS = {
  overview: "Overview",
  curves: "Curves",
  slices: "Slices",
  examples: "Examples",
  prompts: "Prompts",
  compare: "Compare",
};
const TAB_OF = { example: "examples", group: "examples", prompt: "prompts" };
const OF_ONE_RUN = ["examples", "prompts"];
const STATES = {
  live: ", live",
  finished: ", finished",
  stopped: ", stopped early",
  raised: ", raised an error",
  dead: ", dead",
};
const connection = h("span.connection", { role: "status" });

export function showConnection(error) {
  connection.dataset.state = error ? "lost" : isLive ? "live" : "file";
  fill(connection, error?.message ?? (isLive ? "Connected" : "Report"));
}

function runChip(run) {
  const step = h("small");
  const showStep = () => fill(step, `step ${number(run.lastStep)}${STATES[run.state] ?? ""}`);
  const toggle = ({ target }) => {
    const others = hiddenRuns().filter((index) => index !== run.index);
    go(changed({ hide: (target.checked ? others : [...others, run.index]).join(",") }));
  };
  const tick = h("input", { type: "checkbox", checked: !hiddenRuns().includes(run.index), onchange: toggle });
  showStep();
  return h(
    "label",
    { style: { "accent-color": colour(run.index) } },
    runs.length > 1 && tick,
    h("b", {}, run.name),
    follow(step, showStep),
  );
}

export function showHeader() {
  const { view, params } = here();
  document.title = visible(`${runs.map((run) => run.name).join(", ")} · metricsbus`);
  if (!connection.dataset.state) showConnection(null);
  const tab = ([name, title]) =>
    h(
      "a",
      {
        href: link(name, { run: OF_ONE_RUN.includes(name) && params.run }),
        "aria-current": name === (TAB_OF[view] ?? view) && "page",
      },
      title,
    );
  fill(
    document.querySelector("header"),
    h("h1", {}, "metricsbus"),
    h("nav", {}, Object.entries(TABS).map(tab)),
    h(`div.runs.${runs.length > 2 ? "many" : ""}`, {}, runs.map(runChip)),
    connection,
  );
}
