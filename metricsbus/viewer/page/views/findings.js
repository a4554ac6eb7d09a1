// What `explain` found in a run. It can take a while, so the card fills in when the answer is there.

import { bar, failure, notes } from "base/controls";
import { fill, h } from "base/dom";
import { counted, number, percent } from "base/format";
import { link } from "base/route";
import { excerpt, literal } from "base/text";
import { colour } from "charts/looks";
import { afterFirstCharts, askAhead } from "data/ahead";
import { follow, runs } from "data/runs";
import { ask } from "data/source";
import { verdictOf } from "views/verdict";

const RETRY_MILLISECONDS = 1000;
const SHOWN_AT_FIRST = 3;
const pause = () => new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));

export const cardTitle = (run, title) => h("h3", {}, h("span", {}, title), runs.length > 1 && h("span.soft", {}, run.name));

/** The finding that a URL names, once the run has been explained. */
export async function findingOf(run, id) {
  if (id == null) return null;
  let answer;
  while ((answer = await ask("findings", { run: run.index })).pending) await pause();
  return answer.patterns?.find((found) => found.id === id);
}

/** What to mark in the examples of a finding. In a phrase, <number> stands for any. */
export function phraseOf(finding) {
  return finding?.phrase && new RegExp(literal(finding.phrase).replaceAll("<number>", "\\d+").replace(/\s+/g, "\\s+"), "giu");
}

/** The run's verdict comes with its findings, and goes into the node `verdict`. */
export function findingsCard(run, verdict) {
  const body = h("div", {}, h("p.soft", {}, "Reading the examples…"));
  const node = h("section.card.findings", {}, cardTitle(run, "What it is learning"), body);
  let [shown, isAsking] = [null, false];
  async function update() {
    if (isAsking) return;
    isAsking = true;
    try {
      for (let isOutdated = true; isOutdated; await (isOutdated && pause())) {
        const { outdated, pending, ...answer } = await ask("findings", { run: run.index });
        if (!pending && shown !== JSON.stringify(answer)) {
          shown = JSON.stringify(answer);
          const wasOpen = Boolean(body.querySelector("details[open]"));
          fill(body, answer.error ? failure(new Error(answer.error)) : contents(run, answer, wasOpen));
          fill(verdict, answer.check && verdictOf(run, answer.check));
          node.dataset.drawn = "";
          for (const { id, rule } of answer.patterns?.slice(0, SHOWN_AT_FIRST) ?? []) {
            askAhead("tally", { run: run.index, table: "examples", splits: [rule.split], finding: id });
          }
        }
        isOutdated = outdated && node.isConnected;
      }
    } catch (error) {
      if (!shown) fill(body, failure(error));
    }
    isAsking = false;
  }
  afterFirstCharts.then(() => setTimeout(update));
  return follow(node, () => void update());
}

function contents(run, answer, isOpen) {
  const patterns = answer.patterns.map((found) => (
    h("a.finding", { href: link("examples", { run: run.index, split: found.rule.split, finding: found.id }) }, h("b", {}, found.title), h("span", {}, found.text))
  ));
  const later = patterns.slice(SHOWN_AT_FIRST);
  const isPairs = answer.length || answer.suspects.length || answer.patterns.some((found) => found.rule.column !== "completion");
  const otherNotes = answer.notes.filter((note) => !run.notes.includes(note));
  return [
    answer.searched?.enough && [
      h("h4", {}, isPairs ? "What separates chosen from rejected" : "What is paid for"),
      patterns.length ? patterns.slice(0, SHOWN_AT_FIRST) : h("p.soft", {}, "No pattern stands out from chance."),
      later.length > 0 && h("details", { open: isOpen }, h("summary", {}, counted(later.length, "more pattern")), later),
    ],
    answer.rewards.length > 0 && [h("h4", {}, "Share of the learning signal"), answer.rewards.map((reward) => rewardRow(run, reward, answer))],
    answer.wrong_over_right?.share > 0 && h("p.soft", {}, `A wrong answer outranks a right one of its group in ${percent(answer.wrong_over_right.share)} of such pairs.`),
    answer.length && [h("h4", {}, "Length bias"), h("p", {}, `The chosen answer is longer in ${percent(answer.length.chosen_longer)} of pairs, and shorter in ${percent(answer.length.rejected_longer)}.`)],
    answer.suspects.length > 0 && [h("h4", {}, "Suspect pairs"), answer.suspects.slice(0, SHOWN_AT_FIRST).map((pair) => suspectRow(run, pair))],
    !run.tables.includes("examples") && h("p.soft", {}, "Findings need every example, and this run has kept none."),
    notes(otherNotes),
  ];
}

function rewardRow(run, { name, share }, { searched }) {
  const href = link("examples", { run: run.index, split: searched?.split, sort: `rewards/${name}`, order: "descending" });
  return h("a.share", { href }, h("span", {}, name), bar(Math.min(1, Math.max(0, share)), colour(run.index)), h("b", {}, percent(share)));
}

function suspectRow(run, pair) {
  return h("a.finding", { href: link("example", { run: run.index, id: pair.example_id }) },
    h("b", {}, excerpt(pair.prompt_excerpt ?? pair.prompt ?? pair.prompt_id ?? "", null, 90)),
    h("span", {}, `Step ${number(pair.step)}, margin ${number(pair.margin)}: ${pair.reason}.`));
}
