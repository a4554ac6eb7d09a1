// Where a step's time goes, and the one change most likely to help.

import { h } from "base/dom";
import { number, percent } from "base/format";
import { link } from "base/route";
import { colour } from "charts/looks";
import { withFindings } from "data/findings";
import { cardTitle } from "views/findings";

export const timeCard = (run) =>
  withFindings(
    run,
    h("section.card.time"),
    (findings) =>
      findings?.time && [
        cardTitle(run, `Where the time goes: ${number(findings.time.step, 3)} s a step`),
        breakdown(findings.time),
      ],
  );

const duration = (seconds) => (seconds < 0.1 ? `${number(1000 * seconds, 2)} ms` : `${number(seconds, 2)} s`);

function breakdown(time) {
  const shareOf = (seconds) => seconds / (time.step || 1);
  const parts = Object.entries(time.parts).map(([name, seconds], index) => ({ name, seconds, colour: colour(index) }));
  const row = (kind, key, name, seconds, swatch) =>
    h(
      `a.part.${kind}`,
      { href: link("curves", { filter: key }) },
      h("i", { style: { background: swatch ?? "none" } }),
      h("span", {}, name),
      h("span.soft", {}, duration(seconds)),
      h("b", {}, shareOf(seconds) < 0.01 ? "<1%" : percent(shareOf(seconds))),
    );
  const functions = Object.entries(time.rewards).map(([name, seconds]) =>
    row("within", `time/rewards/${name}`, name, seconds),
  );
  const sentences = [
    time.evaluate > 0 && `Evaluation adds ${percent(shareOf(time.evaluate))}.`,
    time.save > 0 && `Saving adds ${percent(shareOf(time.save))}.`,
    time.wait > 0 && `The other ranks wait ${number(time.wait, 2)} s a step, most often for rank ${time.slowest_rank}.`,
    time.waste != null && `${percent(time.waste)} of generated tokens teach nothing.`,
  ];
  return [
    h(
      "p.advice",
      {},
      time.problem
        ? `Fix ${time.problem} before you tune for speed.`
        : [h("b", {}, "Most likely to help. "), time.advice],
    ),
    h(
      "div.stack",
      {},
      parts.map((part) =>
        h("i", { title: part.name, style: { "flex-grow": shareOf(part.seconds), background: part.colour } }),
      ),
    ),
    parts
      .filter((part) => part.seconds > 0)
      .sort((a, b) => b.seconds - a.seconds)
      .map((part) => [
        row("", `time/${part.name}`, part.name, part.seconds, part.colour),
        part.name === "reward" && functions.length > 1 && functions,
      ]),
    sentences.some(Boolean) && h("p.soft", {}, sentences.filter(Boolean).join(" ")),
  ];
}
