// One prompt over training: how it fared at each step, and its attempts at one of them.

import { empty, menu, notes } from "base/controls";
import { fill, h } from "base/dom";
import { counted, number, percent } from "base/format";
import { changed, go, link, refresh, remember } from "base/route";
import { whenInView } from "charts/curves";
import { linesFigure } from "charts/lines";
import { Plot } from "charts/plot";
import { splitLegend, tallyLines } from "charts/tally";
import { examples, tableOf } from "data/examples";
import { follow, refreshOn, withName } from "data/runs";
import { ask } from "data/source";
import { colouring, sideBySide } from "reading/reader";
import { MOST_SIDE_BY_SIDE } from "views/example";
import { cautions, nounOf } from "views/examples";
import { runMenu } from "views/filters";

export async function history(params) {
  const url = location.hash;
  const table = await tableOf(params);
  const query = { ...table.base, where: [["prompt_id", "=", params.id ?? ""]] };
  const rounds = table.base ? await ask("tally", query) : [];
  const heading = [
    h("h2.title", {}, "Prompt history"),
    runMenu(table.run, "prompt", { id: params.id, split: params.split }),
  ];
  const remarks = table.base && notes(cautions(table, query));
  if (!rounds.length)
    return [
      h("div.tools", {}, heading),
      remarks,
      empty(`${table.run.name} has no example of this prompt here.`),
      refreshOn(),
    ];

  const ofSplit = rounds.filter(({ split }) => split === params.split);
  const chosen = ofSplit.find(({ step }) => step === Number(params.step)) ?? ofSplit.at(-1) ?? rounds.at(-1);
  if (location.hash === url) remember({ split: chosen.split, step: chosen.step });
  const { total, rows } = await examples({
    ...query,
    splits: [chosen.split],
    first_step: chosen.step,
    last_step: chosen.step,
    limit: MOST_SIDE_BY_SIDE,
    whole: true,
  });
  const { score, control } = colouring(rows);
  const roundText = ({ split, step, right }) =>
    `${split} · step ${number(step)}${right == null ? "" : ` · ${percent(right)} right`}`;
  const measures = [
    ["right", "Share right", { tickformat: ".0%", range: [-0.06, 1.06] }],
    ["score", `Mean ${table.score}`, {}],
  ];
  return [
    h(
      "div.tools",
      {},
      heading,
      menu(
        "Attempts at",
        rounds.map((round, i) => [i, roundText(round)]),
        rounds.indexOf(chosen),
        (i) => go(roundLink(rounds[i])),
      ),
      h("a.button", { href: link("examples", { ...table.base, where: query.where, sort: "step" }) }, "As a table"),
      control,
      onNewRound(query, rounds),
    ),
    remarks,
    h(
      "div.pair",
      {},
      measures
        .filter(([name]) => rounds.some((round) => round[name] != null))
        .map((measure) => chart(table, query, ...measure)),
    ),
    h("h2.title", {}, withName(table.run, `${roundText(chosen)} · ${counted(total, nounOf(table))}`)),
    sideBySide(table, rows, { score }),
  ];
}

/** The attempts being read stay, and the menu of rounds takes in the new ones. */
function onNewRound(query, rounds) {
  const count = (all) => all.reduce((sum, round) => sum + round.count, 0);
  return follow(
    h("span", { hidden: true }),
    async () => count(await ask("tally", query)) !== count(rounds) && refresh(),
  );
}

const roundLink = ({ split, step }) => changed({ split, step });

function chart(table, query, name, title, yaxis) {
  const [plot, legend] = [new Plot(`history ${name} ${JSON.stringify(query)}`, "low"), h("span.inline-legend")];
  return whenInView(
    h("article.card.chart", { "data-chart": name }, h("h3", {}, h("span", {}, title), legend), plot.node),
    async () => {
      const describe = (round) => `${number(round[name])} (n = ${number(round.count)})`;
      const lines = tallyLines(table, await ask("tally", query), (round) => round[name], describe, roundLink);
      fill(legend, splitLegend(lines));
      await plot.show(linesFigure(lines, { yaxis: { ...yaxis, nticks: 4 } }));
    },
  );
}
