// A run's examples as a table to search, filter and sort, under a chart of where in the run they are.

import { empty, notes, pager } from "base/controls";
import { h } from "base/dom";
import { counted, number, percent, stepsText } from "base/format";
import { changed, link, numberOf, remember } from "base/route";
import { tallyChart } from "charts/tally";
import { examples as findExamples, queryOf, tableOf } from "data/examples";
import { findingOf, phraseOf } from "data/findings";
import { refreshOn } from "data/runs";
import { isLive } from "data/source";
import { sheet } from "reading/sheet";
import { filterChips, filterTools, runMenu } from "views/filters";
import { newRowsNotice } from "views/news";

const PAGE = 50;

export const nounOf = (table) => (table.base.table === "samples" ? "sampled row" : "example");

export async function examples(given) {
  const url = location.hash;
  const table = await tableOf(given);
  // A young run has its sampled rows before its examples.
  const onChange = refreshOn(() => [table.run.tables, table.run.state]);
  if (!table.base)
    return [
      h("div.tools", {}, runMenu(table.run, "examples")),
      empty(unwritten(table.run) ?? "This run has no examples and no sampled rows."),
      onChange,
    ];
  const upto = given.upto ?? (isLive && given.to == null ? table.steps.at(-1)?.step : null);
  if (location.hash === url) remember({ upto });
  const params = { ...given, upto };
  const finding = await findingOf(table.run, params.finding);
  const query = { ...queryOf(params, table), offset: Number(params.offset ?? 0), limit: PAGE };
  const { total, rows } = await findExamples(query);

  // An example's URL keeps the list's, so that it can step to the next row.
  const linkTo = (row, index) =>
    link("example", { ...params, ...table.base, offset: null, id: row.id, at: query.offset + index });
  const isSearch = params.q != null || params.finding != null;
  const scope = rowsIn(table, query);
  const countIn = (latest) => rowsIn(latest, { ...query, last_step: numberOf(params.to) }).count;
  const lastWritten = stepsIn(table, query).at(-1)?.step ?? -1;
  const isAhead = lastWritten < Math.min(numberOf(params.to ?? params.from) ?? 0, table.run.lastStep);
  const missing = isAhead && table.base.table === "examples" && unwritten(table.run, lastWritten);
  return [
    filterTools(table, params),
    filterChips(table, params, finding),
    notes([...cautions(table, query, scope), ...(missing && rows.length ? [missing] : [])]),
    finding &&
      finding.rule.split !== params.split &&
      notes([`This finding is about ${finding.rule.split}, and matches no row of another split.`]),
    tallyChart(table, query),
    h(
      "div.tools",
      {},
      h("b", { role: "status" }, counted(total, nounOf(table))),
      isSearch &&
        !query.where.length &&
        scope.held > 0 &&
        h("span.soft", {}, `${percent(total / scope.held)} of ${number(scope.held)}`),
      newRowsNotice([table], countIn, { shown: scope.count, atOnce: !total && !(isSearch && scope.count) }),
      pager(query.offset, PAGE, total),
    ),
    rows.length ? sheet(table, rows, query, params.q ?? phraseOf(finding), linkTo) : nothing(table, query, missing),
    rows.length > 10 && h("div.tools", {}, pager(query.offset, PAGE, total)),
    (!rows.length || table.base.table !== (params.table ?? "examples")) && onChange,
  ];
}

const stepsIn = (table, { splits }) => table.steps.filter(({ split }) => splits?.includes(split) ?? true);

/** How many rows the query's splits and steps have, and how many of them the page can reach. */
export function rowsIn(table, query) {
  const steps = stepsIn(table, query).filter(
    ({ step }) => step >= (query.first_step ?? step) && step <= (query.last_step ?? step),
  );
  const sum = (pick) => steps.reduce((total, row) => total + pick(row), 0);
  return { count: sum((row) => row.count), held: sum((row) => row.held ?? row.count) };
}

/** Says where the rows shown are not all that there were. */
export function cautions(table, query, { count, held } = rowsIn(table, query)) {
  const names = table.columns.map(({ name }) => name);
  const searched = query.search ? `, so the search did not cover the other ${number(count - held)}` : "";
  const lacksText = !names.includes("prompt") && table.base.table === "examples" && table.run.tables.length > 1;
  return [
    table.base.table === "samples" &&
      "These are only the rows sampled for each log, which favour the best and the worst.",
    table.base.table === "samples" && !table.run.tables.includes("examples") && table.run.notes[0],
    lacksText && "This run kept its examples without their text. The sampled rows have text.",
    held < count &&
      `This file holds ${number(held)} of the ${counted(count, nounOf(table))} of ${stepsText(query.first_step, query.last_step)}${searched}. The live viewer has them all.`,
    ...query.where.map(
      ([name]) => !names.includes(name) && `These rows have no column ${name}, so its filter leaves none.`,
    ),
  ].filter(Boolean);
}

/** Why a run may lack the examples of its newest logs, if there is a reason. */
function unwritten({ state }, lastWritten = -1) {
  const which = lastWritten < 0 ? "its examples" : `its examples past step ${number(lastWritten)}`;
  if (state === "dead") return `The run died before it wrote ${which}.`;
  if (state !== "live") return null;
  if (!isLive) return `When this file was made, the run had not yet written ${which}.`;
  return `The run has not yet written ${which}. They come up to a minute after their curves, and will show here.`;
}

function nothing(table, query, reason) {
  const steps = stepsIn(table, query)
    .filter((row) => row.held !== 0)
    .map(({ step }) => step);
  const nearest = [
    steps.findLast((step) => step < query.first_step),
    steps.find((step) => step > (query.last_step ?? Infinity)),
  ];
  const links = nearest
    .filter((step) => step != null)
    .map((step) =>
      h("a.button", { href: changed({ from: step, to: step, offset: null }) }, `Go to step ${number(step)}`),
    );
  const sampled =
    reason &&
    table.run.tables.includes("samples") &&
    h("a.button", { href: changed({ table: "samples" }) }, "See the sampled rows");
  return empty(
    reason || `No ${nounOf(table)}s match in ${stepsText(query.first_step, query.last_step)}.`,
    " ",
    links,
    sampled,
  );
}
