// The prompts of a split as a map of solve rate over training, beside one page of them.

import { empty, failure, menu, named, pager } from "base/controls";
import { h } from "base/dom";
import { number, percent, stepsText } from "base/format";
import { changed, go, link, numberOf } from "base/route";
import { excerpt } from "base/text";
import { whenInView } from "charts/curves";
import { Plot } from "charts/plot";
import { tableOf } from "data/examples";
import { chosenRun, refreshOn } from "data/runs";
import { ask } from "data/source";
import { rowsIn } from "views/examples";
import { runMenu } from "views/filters";
import { newRowsNotice } from "views/news";

/** From never solved to always solved. Orange and blue can be told apart with any kind of colour vision. */
const [UNSOLVED, HALF, SOLVED] = ["#e5793a", "#e3dcc8", "#2f6fdb"];

function rateColour(rate) {
  const [far, share] = rate < 0.5 ? [UNSOLVED, 1 - 2 * rate] : [SOLVED, 2 * rate - 1];
  return `color-mix(in srgb, ${far} ${100 * share}%, ${HALF})`;
}

export async function prompts(params) {
  const run = chosenRun(params.run, (each) => each.tables.includes("examples"));
  if (!run.tables.includes("examples"))
    return [
      h("div.tools", {}, runMenu(run, "prompts")),
      empty("The map needs every example. ", run.notes.join(" ")),
      refreshOn(),
    ];
  const table = await tableOf({ run: run.index, table: "examples" });
  const { splits } = table;
  const base = { run: run.index, split: splits.includes(params.split) ? params.split : splits[0] };
  const map = await ask("prompt_map", base);
  const pageOf = (place) => place - (place % map.page);
  const offset = pageOf(Number(params.offset ?? 0));
  const pick = (place) => changed({ offset: pageOf(place), pick: place });
  const list = await ask("prompts", { ...base, offset }).then(
    (rows) => rows.map((row, i) => promptRow(row, base, map, offset + i === numberOf(params.pick))),
    failure,
  );
  const key = h(
    "span.hint",
    {},
    "0% right",
    h("i.gradient", { style: { background: `linear-gradient(90deg, ${UNSOLVED}, ${HALF}, ${SOLVED})` } }),
    "100%",
  );
  return [
    h(
      "div.tools",
      {},
      runMenu(run, "prompts", { split: params.split }),
      menu("Split", named(splits), base.split, (split) => go(changed({ split, offset: null, pick: null }))),
      h(
        "div.chips",
        {},
        map.statuses.map(({ status, wording, start, count }) =>
          h("a.chip", { href: pick(start), "data-status": status }, h("b", {}, number(count)), ` ${wording}`),
        ),
      ),
      newRowsNotice([table], (latest) => rowsIn(latest, { splits: [base.split] }).count, { atOnce: true }),
      key,
    ),
    !map.total
      ? empty("These examples do not say which prompt they answer.")
      : h(
          "div.beside.map",
          {},
          mapCard(base, offset, pick),
          h(
            "section.card.prompt-list",
            {},
            h("div.tools", {}, h("b", {}, "Prompts, by status and solve rate"), pager(offset, map.page, map.total)),
            list,
          ),
        ),
  ];
}

function promptRow(row, base, map, isPicked) {
  const cells = row.cells.map(([right, judged], i) =>
    h("i", {
      title: judged > 0 && `${stepsText(...map.columns[i])}: ${right} of ${judged} right`,
      style: judged ? { background: rateColour(right / judged) } : {},
    }),
  );
  return h(
    `a.prompt.${isPicked ? "picked" : ""}`,
    { href: link("prompt", { ...base, id: row.prompt_id }) },
    h("span", {}, excerpt(row.prompt || row.prompt_id, null, 130)),
    h("span.strip", {}, cells),
    h(
      "span",
      {},
      h("b", {}, `${number(row.right)} of ${number(row.judged)}`),
      h("small", {}, map.statuses.find(({ status }) => status === row.status)?.wording),
    ),
  );
}

function mapCard(base, offset, pick) {
  const plot = new Plot(`map ${JSON.stringify(base)}`, "tall");
  const node = h(
    "article.card.chart",
    { "data-chart": "prompts" },
    h("h3", {}, h("span", {}, "Solve rate"), h("span.soft", {}, "prompts down, steps across")),
    plot.node,
  );
  return whenInView(node, async () => {
    const { bands, band, columns, total, page } = await ask("prompt_map", base);
    const ticks = [...columns.keys()].filter((i) => i % Math.ceil(columns.length / 6) === 0);
    await plot.show({
      traces: [
        {
          type: "heatmap",
          showscale: false,
          zmin: 0,
          zmax: 1,
          colorscale: [
            [0, UNSOLVED],
            [0.5, HALF],
            [1, SOLVED],
          ],
          z: bands.map((cells) => cells.map(([right, judged]) => (judged ? right / judged : null))),
          y0: band / 2,
          dy: band,
        },
      ],
      layout: {
        xaxis: { showgrid: false, tickvals: ticks, ticktext: ticks.map((i) => number(columns[i][1])) },
        yaxis: { showgrid: false, range: [total, 0] },
        shapes:
          total > page
            ? [
                {
                  type: "rect",
                  xref: "paper",
                  x0: 0,
                  x1: 1,
                  y0: offset,
                  y1: Math.min(total, offset + page),
                  line: { color: "#7f899b", width: 2 },
                },
              ]
            : [],
      },
      targetAt({ x, y }) {
        const [column, row] = [Math.round(x), Math.floor(y / band)];
        if (!bands[row]?.[column]) return null;
        const [right, judged] = bands[row][column];
        const which =
          band > 1
            ? `Prompts ${number(row * band + 1)} to ${number(Math.min(total, (row + 1) * band))}`
            : `Prompt ${row + 1}`;
        const rate = judged ? `${number(right)} of ${number(judged)} right (${percent(right / judged)})` : "no attempt";
        return {
          href: pick(Math.min(total - 1, Math.floor(y))),
          tip: [h("h4", {}, which), h("p", {}, `${stepsText(...columns[column])}: ${rate}`)],
        };
      },
    });
  });
}
