// What to look at first: the verdict, alerts, the few curves that matter, what the run is learning, and where its time goes.

import { empty } from "base/controls";
import { cached, fill, h, unique } from "base/dom";
import { counted, number } from "base/format";
import { link } from "base/route";
import { curveCard } from "charts/curves";
import { habitCard } from "charts/habit";
import { alertLink } from "data/examples";
import { alertsOf, SHOWN_AT_FIRST } from "data/findings";
import { follow, runs, shownRuns, withName } from "data/runs";
import { findingsCard } from "views/findings";
import { timeCard } from "views/time";
import { verdictOf } from "views/verdict";

const MOST_CURVES = 6;
export const HEADLINES = [
  "reward",
  "rewards/accuracies",
  "pass_at_1",
  "rewards/margins",
  "accuracy",
  "loss",
  "completions/mean_length",
  "kl",
  "entropy",
  "frac_reward_zero_std",
  "rewards/chosen",
  "rewards/rejected",
  "mean_token_accuracy",
  "grad_norm",
];

export const shownKeys = () => unique(shownRuns().flatMap((run) => run.charts.map((chart) => chart.key)));

function headlines() {
  const keys = shownKeys();
  // GRPO's loss is near 0 whatever the model learns.
  const isAllGrpo = shownRuns().every((run) => run.charts.some((chart) => chart.key === "frac_reward_zero_std"));
  const known = HEADLINES.filter((key) => keys.includes(key) && !(isAllGrpo && key === "loss"));
  return (known.length >= 3 ? known : unique([...known, ...keys])).slice(0, MOST_CURVES);
}

const alertRows = (run) =>
  alertsOf(run).map((alert) =>
    h(
      `a.alert.${alert.isDismissed ? "dismissed" : ""}`,
      { href: alertLink(run, alert) },
      h("b", {}, withName(run, alert.name)),
      h("span", {}, alert.message),
      h("small", {}, `step ${number(alert.step)} →`),
    ),
  );

export function overview() {
  const cards = new Map();
  const [alerts, remarks, curves, more] = [h("div.alerts"), h("div"), h("div.grid"), h("p.more")];
  const habitsOf = (run) =>
    (run.findings?.changes ?? [])
      .slice(0, SHOWN_AT_FIRST)
      .map((change) => cached(cards, JSON.stringify([run.index, change]), () => habitCard(run, change)));
  function update() {
    const keys = headlines();
    fill(alerts, shownRuns().map(alertRows));
    fill(
      remarks,
      shownRuns().map(
        (run) => run.notes.length > 0 && h("p.note", {}, runs.length > 1 && `${run.name}: `, run.notes.join(" ")),
      ),
    );
    fill(
      curves,
      keys.map((key) => cached(cards, key, () => curveCard(key))),
      shownRuns().map(habitsOf),
    );
    if (!keys.length)
      fill(curves, empty(shownRuns().length ? "No metrics have been logged yet." : "Tick a run to see it."));
    fill(
      more,
      shownKeys().length > keys.length &&
        h("a", { href: link("curves") }, `${counted(shownKeys().length - keys.length, "more curve")} →`),
    );
  }
  update();
  const insights = h("div.insights", {}, shownRuns().map(findingsCard), shownRuns().map(timeCard));
  return follow(
    h(
      "div",
      {},
      shownRuns().map(verdictOf),
      alerts,
      remarks,
      h("div.overview", {}, h("div", {}, curves, more), insights),
    ),
    update,
  );
}
