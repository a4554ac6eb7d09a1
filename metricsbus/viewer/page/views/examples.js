// A run's examples as a table to search, filter and sort, under a chart of where in the run they are.

import { empty, notes, pager } from "base/controls";
import { fill, h } from "base/dom";
import { counted, number, percent, stepsText } from "base/format";
import { changed, link, numberOf, remember } from "base/route";
import { tallyChart } from "charts/tally";
import { examples as findExamples, queryOf, tableOf } from "data/examples";
import { follow } from "data/runs";
import { ask, isLive } from "data/source";
import { sheet } from "reading/sheet";
import { filterChips, filterTools, runMenu } from "views/filters";
import { findingOf, phraseOf } from "views/findings";

const PAGE = 50;

export const nounOf = (table) => (table.base.table === "samples" ? "sampled row" : "example");

export async function examples(given) {
  const url = location.hash;
  const table = await tableOf(given);
  if (!table.base) return [h("div.tools", {}, runMenu(table.run, "examples")), empty("This run has no examples and no sampled rows.")];
  const upto = given.upto ?? (isLive && given.to == null ? table.steps.at(-1)?.step : null);
  if (location.hash === url) remember({ upto });
  const params = { ...given, upto };
  const finding = await findingOf(table.run, params.finding);
  const query = { ...queryOf(params, table), offset: Number(params.offset ?? 0), limit: PAGE };
  const { total, rows } = await findExamples(query);

  // An example's URL keeps the list's, so that it can step to the next row.
  const linkTo = (row, index) => link("example", { ...params, ...table.base, offset: null, id: row.id, at: query.offset + index });
  const isSearch = params.q != null || params.finding != null;
  const scope = rowsIn(table, query);
  return [
    filterTools(table, params),
    filterChips(table, params, finding),
    notes(cautions(table, query, scope)),
    finding && finding.rule.split !== params.split && notes([`This finding is about ${finding.rule.split}, and matches no row of another split.`]),
    tallyChart(table, query),
    h("div.tools", {},
      h("b", { role: "status" }, counted(total, nounOf(table))),
      isSearch && !query.where.length && scope.held > 0 && h("span.soft", {}, `${percent(total / scope.held)} of ${number(scope.held)}`),
      isLive && newRowsNotice(table, { ...query, last_step: numberOf(params.to) }, scope),
      pager(query.offset, PAGE, total)),
    rows.length ? sheet(table, rows, query, params.q ?? phraseOf(finding), linkTo) : nothing(table, query),
    rows.length > 10 && h("div.tools", {}, pager(query.offset, PAGE, total)),
  ];
}

const stepsIn = (table, { splits }) => table.steps.filter(({ split }) => splits?.includes(split) ?? true);

/** How many rows the query's splits and steps have, and how many of them the page can reach. */
export function rowsIn(table, query) {
  const steps = stepsIn(table, query).filter(({ step }) => step >= (query.first_step ?? step) && step <= (query.last_step ?? step));
  const sum = (pick) => steps.reduce((total, row) => total + pick(row), 0);
  return { count: sum((row) => row.count), held: sum((row) => row.held ?? row.count) };
}

/** Says where the rows shown are not all that there were. */
export function cautions(table, query, { count, held } = rowsIn(table, query)) {
  const names = table.columns.map(({ name }) => name);
  const searched = query.search ? `, so the search did not cover the other ${number(count - held)}` : "";
  const lacksText = !names.includes("prompt") && table.base.table === "examples" && table.run.tables.length > 1;
  return [
    table.base.table === "samples" && "These are only the rows sampled for each log, which favour the best and the worst.",
    table.base.table === "samples" && !table.run.tables.includes("examples") && table.run.notes[0],
    lacksText && "This run kept its examples without their text. The sampled rows have text.",
    held < count && `This file holds ${number(held)} of the ${counted(count, nounOf(table))} of ${stepsText(query.first_step, query.last_step)}${searched}. metricsbus view has them all.`,
    ...query.where.map(([name]) => !names.includes(name) && `These rows have no column ${name}, so its filter leaves none.`),
  ].filter(Boolean);
}

function nothing(table, query) {
  const steps = stepsIn(table, query).filter((row) => row.held !== 0).map(({ step }) => step);
  const nearest = [steps.findLast((step) => step < query.first_step), steps.find((step) => step > (query.last_step ?? Infinity))];
  const links = nearest.filter((step) => step != null).map((step) => (
    h("a.button", { href: changed({ from: step, to: step, offset: null }) }, `Go to step ${number(step)}`)
  ));
  return empty(`No ${nounOf(table)}s match in ${stepsText(query.first_step, query.last_step)}. `, links);
}

/** New rows would move those being read, so they wait until the reader asks. */
function newRowsNotice(table, query, shown) {
  const node = h("span");
  function refresh() {
    remember({ upto: null });
    dispatchEvent(new HashChangeEvent("hashchange"));
  }
  function update(latest) {
    const more = rowsIn(latest, query).count - shown.count;
    fill(node, more !== 0 && h("button.fresh", { onclick: refresh }, more > 0 ? `${number(more)} new: refresh` : "The run changed: refresh"));
  }
  update(table);
  return follow(node, async () => update(await ask("table", table.base)));
}
