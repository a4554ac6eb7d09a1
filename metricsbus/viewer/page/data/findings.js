// Each run's verdict and findings. They can take a minute, so views show them when they come.

import { fill } from "base/dom";
import { here } from "base/route";
import { literal } from "base/search";
import { afterFirstCharts, askAhead } from "data/ahead";
import { follow, shownRuns, updateAll } from "data/runs";
import { ask } from "data/source";

const RETRY_MILLISECONDS = 1000;
export const SHOWN_AT_FIRST = 3;

const pause = () => new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
const areWanted = () => ["overview", "curves", "slices"].includes(here().view);
const beingRead = new Set();

/** Sets `findings` on each shown run, and keeps asking until they are of the run as it is now. */
export async function readFindings() {
  await afterFirstCharts;
  for (const run of shownRuns().filter((each) => areWanted() && !beingRead.has(each))) {
    beingRead.add(run);
    readUntilCurrent(run)
      .catch((error) => !run.findings && take(run, { error: error.message }))
      .finally(() => beingRead.delete(run));
  }
}

async function readUntilCurrent(run) {
  while (areWanted()) {
    const stamp = run.stamp;
    const { outdated, pending, ...answer } = await ask("findings", { run: run.index });
    if (!pending && JSON.stringify(answer) !== JSON.stringify(run.findings)) take(run, answer);
    if (!outdated && stamp === run.stamp) return;
    await pause();
  }
}

function take(run, answer) {
  run.findings = answer;
  updateAll();
  for (const { id, rule } of [answer.patterns, answer.changes].flatMap(
    (found) => found?.slice(0, SHOWN_AT_FIRST) ?? [],
  )) {
    askAhead("tally", { run: run.index, table: "examples", splits: [rule.split], finding: id });
  }
}

/** Fills `node` with what `contentOf` makes of a run's findings, now and whenever they change. Open parts stay open. */
export function withFindings(run, node, contentOf) {
  let shown = null;
  function update() {
    if (shown === run.findings) return;
    shown = run.findings;
    const opened = [...node.querySelectorAll("details")].map((part) => part.open);
    fill(node, contentOf(run.findings));
    for (const [i, part] of node.querySelectorAll("details").entries()) part.open = Boolean(opened[i]);
    if (run.findings) node.dataset.drawn = "";
  }
  update();
  return follow(node, update);
}

/** The finding that a URL names, once the run has been explained. */
export async function findingOf(run, id) {
  if (id == null) return null;
  const answer = await ask("findings", { run: run.index });
  if (answer.pending) return pause().then(() => findingOf(run, id));
  return ["patterns", "changes", "penalised", "folded"]
    .flatMap((name) => answer[name] ?? [])
    .find((found) => found.id === id);
}

/** What to mark in the examples of a finding. In a phrase, <number> stands for any. */
export function phraseOf(finding) {
  return (
    finding?.phrase && new RegExp(literal(finding.phrase).replaceAll("<number>", "\\d+").replace(/\s+/g, "\\s+"), "giu")
  );
}

export const problemsOf = (run) => run.findings?.check?.problems ?? [];

/** A run's alerts. The verdict has seen the whole record, so an alert's own advice gives way to it. */
export function alertsOf(run) {
  const listed = problemsOf(run)
    .flatMap((problem) => [problem, ...problem.symptoms])
    .map(({ name }) => name);
  return run.alerts.map((alert) => {
    if (listed.includes(alert.name))
      return { ...alert, message: "Raised during training. See the verdict on the overview." };
    // A NaN is a fact, and no judgement.
    if (run.findings?.check?.checked.includes(alert.name) && alert.name !== "nonfinite") {
      return {
        ...alert,
        isDismissed: true,
        message: "Raised during training, but the whole record does not bear it out.",
      };
    }
    return listed.length ? { ...alert, message: "Raised during training. Fix the verdict's problems first." } : alert;
  });
}
