// What `check` says of a run: its problems, causes first, or that it found none.

import { failure } from "base/controls";
import { h } from "base/dom";
import { counted, number } from "base/format";
import { link } from "base/route";
import { problemLink } from "data/examples";
import { withFindings } from "data/findings";
import { withName } from "data/runs";

const when = ({ step, until }) =>
  until == null
    ? `from step ${number(step)}`
    : until === step
      ? `at step ${number(step)}`
      : `steps ${number(step)} to ${number(until)}`;

function problemCard(run, problem) {
  const examples = problem.examples.map(({ example_id: id, step }, i) =>
    h("a", { href: link("example", { run: run.index, id }) }, `Example ${i + 1}, step ${number(step)} →`),
  );
  return h(
    "section.problem",
    {},
    h("p", {}, h("b", {}, withName(run, problem.name)), `, ${when(problem)}. ${problem.message}`),
    problem.symptoms.map((symptom) =>
      h("p.soft", {}, `This explains ${symptom.name}, ${when(symptom)}: ${symptom.message}`),
    ),
    h("p", {}, problem.advice, problem.checkpoint && ` Last good checkpoint: step ${number(problem.checkpoint.step)}.`),
    h(
      "p.links",
      {},
      examples,
      run.tables.length > 0 && h("a", { href: problemLink(run, problem) }, "All examples of these steps →"),
    ),
  );
}

function judgement(run, { problems, checked, skipped, notes }) {
  const summary = problems.length
    ? "What was checked."
    : withName(run, checked.length ? "No problem found." : "Nothing could be checked.");
  return [
    problems.map((problem) => problemCard(run, problem)),
    h(
      "details.checked",
      {},
      h("summary", {}, summary, skipped.length > 0 && ` ${counted(skipped.length, "check")} could not be made.`),
      checked.length > 0 && h("p", {}, `Checked: ${checked.join(", ")}.`),
      skipped.map(({ name, reason }) => h("p", {}, `Not checked: ${name}. ${reason}`)),
    ),
    notes.filter((note) => !run.notes.includes(note)).map((note) => h("p.checked", {}, withName(run, note))),
  ];
}

export const verdictOf = (run) =>
  withFindings(run, h("div.verdict"), (findings) => {
    if (!findings) return h("p.checked", {}, withName(run, "Checking the run…"));
    return findings.error ? failure(new Error(withName(run, findings.error))) : judgement(run, findings.check);
  });
