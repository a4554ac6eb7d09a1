// Asks for examples, and links to them from a point, an alert or a slice.

import { link, numberOf } from "base/route";
import { chosenRun } from "data/runs";
import { cellsOf } from "data/select";
import { ask } from "data/source";

/** Columns that say where a row belongs, and so are not searched. */
export const PLACES = ["step", "split", "evaluation", "prompt_id", "dataset_row", "rescored_from"];
/** A log has slices for this many values. */
const MOST_SLICES = 64;
const FLAGS = new Map([
  ...["true", "right", "1"].map((word) => [word, "true"]),
  ...["false", "wrong", "0"].map((word) => [word, "false"]),
]);

/** The run, and its table of every example or else of sampled rows, that a URL names. */
export async function tableOf(params) {
  const run = chosenRun(params.run, (candidate) => candidate.tables.length);
  const name = run.tables.includes(params.table) ? params.table : run.tables[0];
  if (!name) return { run };
  const base = { run: run.index, table: name };
  return { run, base, ...(await ask("table", base)) };
}

export function searchedColumns(table) {
  return table.columns.filter(({ name, kind }) => kind === "text" && !PLACES.includes(name)).map(({ name }) => name);
}

/** What a URL asks of a table. A search starts at its first step, and anything else at the last. */
export function queryOf(params, table) {
  // `upto` is where a live run ended when the list was first shown. Later rows would shift its pages.
  const hasGrown = table.steps.at(-1)?.step > (numberOf(params.upto) ?? Infinity);
  return {
    ...table.base,
    splits: params.split == null ? null : splitsOf(params.split, table.splits),
    first_step: numberOf(params.from),
    last_step: numberOf(params.to ?? (hasGrown ? params.upto : null)),
    where: JSON.parse(params.where ?? "[]").map((filter) => asStored(filter, table)),
    finding: params.finding,
    search: params.q,
    within: params.in == null ? searchedColumns(table) : [params.in],
    sort: params.sort ?? "step",
    descending: params.sort == null ? params.q == null && params.to == null : params.order === "descending",
  };
}

/** The page shows `correct` as right or wrong, and Python spells a flag True. */
function asStored([name, test, value], table) {
  const isFlag =
    typeof value === "string" && table.columns.some((column) => column.name === name && column.kind === "bool");
  return [name, test, isFlag ? (FLAGS.get(value.trim().toLowerCase()) ?? value) : value];
}

/** A value pooled over several eval sets has the split "eval", and its examples are theirs. */
function splitsOf(split, splits) {
  const pooled = splits.filter((name) => name.startsWith(`${split}_`));
  return splits.includes(split) || !pooled.length ? [split] : pooled;
}

export async function examples(query) {
  const { total, rows } = await ask("examples", query);
  return { total, rows: rows.map((row) => ({ ...row, cells: cellsOf(row) })) };
}

/** What lies behind a log: one evaluation, or the steps since the training log before it. */
export function behind(run, split, step, where = []) {
  const before = split === "train" ? run.windowEnds.findLast((end) => end < step) : step - 1;
  const from = before == null ? Math.min(1, step) : before + 1;
  return { run: run.index, split, from, to: step, where: where.length ? where : null };
}

/** The filter for one slice. The run's own slice_by is the column "slice", and "other" is the values past the limit. */
export function sliceFilter(run, column, value, values) {
  const isNamedInLogs = run.slices.some((chart) => chart.column === run.sliceBy);
  const name = run.sliceBy && (column === run.sliceBy || !isNamedInLogs) ? "slice" : column;
  const isRest = value === "other" && values.length > MOST_SLICES;
  return isRest ? [name, "is none of", values.filter((each) => each !== value)] : [name, "=", value];
}

export const problemLink = (run, { step, until, evidence }) =>
  link("examples", { run: run.index, split: evidence.split ?? "train", from: step, to: until, sort: "step" });

export function alertLink(run, alert) {
  if (alert.prompt_id == null) return link("examples", behind(run, alert.split, alert.logged));
  const where = [["prompt_id", "=", alert.prompt_id]];
  return link("examples", { run: run.index, split: alert.split, from: alert.step, to: alert.step, where });
}
