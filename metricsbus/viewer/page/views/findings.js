// What `explain` found in a run.

import { bar, notes } from "base/controls";
import { h } from "base/dom";
import { counted, number, percent } from "base/format";
import { link } from "base/route";
import { excerpt } from "base/text";
import { colour } from "charts/looks";
import { SHOWN_AT_FIRST, withFindings } from "data/findings";
import { runs } from "data/runs";

export const cardTitle = (run, title) =>
  h("h3", {}, h("span", {}, title), runs.length > 1 && h("span.soft", {}, run.name));

export const findingsCard = (run) =>
  withFindings(run, h("section.card.findings"), (findings) => [
    cardTitle(run, "What it is learning"),
    findings && !findings.error ? contents(run, findings) : h("p.soft", {}, findings?.error ?? "Reading the examples…"),
  ]);

function contents(run, answer) {
  const row = (found) =>
    h(
      "a.finding",
      { href: link("examples", { run: run.index, split: found.rule.split, finding: found.id }) },
      h("b", {}, found.title),
      h("span", {}, found.text),
    );
  const foldedAway = (summary, found) =>
    found.length > 0 && h("details", {}, h("summary", {}, summary), found.map(row));
  const listed = (found, noun) => [
    found.slice(0, SHOWN_AT_FIRST).map(row),
    foldedAway(counted(found.length - SHOWN_AT_FIRST, `more ${noun}`), found.slice(SHOWN_AT_FIRST)),
  ];
  return [
    answer.changes.length > 0 && [h("h4", {}, "What changed, and when"), listed(answer.changes, "change")],
    answer.searched?.enough && [
      h("h4", {}, answer.isPairs ? "What separates chosen from rejected" : "What is paid for"),
      listed(answer.patterns, "pattern"),
      !answer.patterns.length && !answer.folded.length && h("p.soft", {}, "No pattern stands out from chance."),
    ],
    foldedAway(`${counted(answer.folded.length, "mere sign")} of a right or a wrong answer`, answer.folded),
    answer.penalised.length > 0 && [h("h4", {}, "What is penalised"), listed(answer.penalised, "pattern")],
    answer.rewards.length > 0 && [
      h("h4", {}, "Share of the learning signal"),
      answer.rewards.map((reward) => rewardRow(run, reward, answer)),
    ],
    answer.wrong_over_right?.share > 0 &&
      h(
        "p.soft",
        {},
        `A wrong answer outranks a right one of its group in ${percent(answer.wrong_over_right.share)} of such pairs.`,
      ),
    answer.length && [
      h("h4", {}, "Length bias"),
      h(
        "p",
        {},
        `The chosen answer is longer in ${percent(answer.length.chosen_longer)} of pairs, and shorter in ${percent(answer.length.rejected_longer)}.`,
      ),
    ],
    answer.suspects.length > 0 && [
      h("h4", {}, "Suspect pairs"),
      answer.suspects.slice(0, SHOWN_AT_FIRST).map((pair) => suspectRow(run, pair)),
    ],
    !run.tables.includes("examples") && h("p.soft", {}, "Findings need every example, and this run has kept none."),
    notes(answer.notes.filter((note) => !run.notes.includes(note))),
  ];
}

function rewardRow(run, { name, share }, { searched }) {
  const href = link("examples", {
    run: run.index,
    split: searched?.split,
    sort: `rewards/${name}`,
    order: "descending",
  });
  return h(
    "a.share",
    { href },
    h("span", {}, name),
    bar(Math.min(1, Math.max(0, share)), colour(run.index)),
    h("b", {}, percent(share)),
  );
}

function suspectRow(run, pair) {
  return h(
    "a.finding",
    { href: link("example", { run: run.index, id: pair.example_id }) },
    h("b", {}, excerpt(pair.prompt_excerpt ?? pair.prompt ?? pair.prompt_id ?? "", null, 90)),
    h("span", {}, `Step ${number(pair.step)}, margin ${number(pair.margin)}: ${pair.reason}.`),
  );
}
