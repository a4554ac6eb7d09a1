// The controls that narrow a table of examples, and a chip for each filter in force.

import { menu, named } from "base/controls";
import { h, unique } from "base/dom";
import { number, stepsText } from "base/format";
import { changed, go, link, numberOf } from "base/route";
import { behind, searchedColumns } from "data/examples";
import { runs } from "data/runs";

const TESTS = ["=", "≠", "<", "≤", ">", "≥", "contains", "is missing", "is not finite"];
const takesValue = (test) => test !== "is missing" && test !== "is not finite";
const narrowed = (params) => changed({ ...params, offset: null, upto: null });
const filtersOf = (params) => JSON.parse(params.where ?? "[]");
/** An evaluation belongs to one step, so its filter does not go along to another. */
const filtersAtAnyStep = (params) => filtersOf(params).filter(([name]) => name !== "evaluation");
const withFilters = (filters) => narrowed({ where: filters.length ? filters : null });

/** `kept` are the parameters that still make sense in another run. */
export function runMenu(run, view, kept = {}) {
  return (
    runs.length > 1 &&
    menu(
      "Run",
      runs.map((each) => [each.index, each.name]),
      run.index,
      (index) => go(link(view, { ...kept, run: index })),
    )
  );
}

export function filterTools(table, params) {
  const search = h("input", {
    type: "search",
    placeholder: "Search all steps and splits",
    "aria-label": "Search",
    value: params.q,
  });
  // A new search covers the whole run. Its steps and split can be narrowed afterwards.
  const onsubmit = (event) => {
    event.preventDefault();
    go(
      narrowed(
        search.value
          ? {
              q: search.value,
              split: null,
              from: null,
              to: null,
              sort: null,
              order: null,
              where: filtersOf(params).some(([name]) => name === "evaluation") ? null : params.where,
            }
          : { q: null },
      ),
    );
  };
  const choose = (name) => (value) => go(narrowed({ [name]: value }));
  const tables = [
    ["examples", "every example"],
    ["samples", "sampled rows"],
  ];
  return h(
    "div.tools",
    {},
    h("form.search", { onsubmit }, search, h("button", {}, "Search")),
    menu("In", [["", "any text"], ...named(searchedColumns(table))], params.in ?? "", choose("in")),
    runMenu(table.run, "examples", { ...params, offset: null, upto: null, finding: null }),
    menu(
      "Split",
      [["", "all"], ...named(unique([...table.splits, params.split].filter(Boolean)))],
      params.split ?? "",
      choose("split"),
    ),
    stepField(params),
    table.run.tables.length > 1 &&
      menu("Rows", tables, table.base.table, (name) => go(narrowed({ table: name, finding: null }))),
  );
}

function stepField(params) {
  const { from, to } = params;
  const onchange = ({ target: { value } }) => {
    const step = value === "" ? null : Math.round(Number(value));
    const others = filtersAtAnyStep(params);
    go(narrowed({ from: step, to: step, where: others.length ? others : null }));
  };
  return h(
    "label.field",
    {},
    "Step",
    h("input", {
      type: "number",
      min: 0,
      placeholder: (from ?? to) == null ? "all" : "several",
      "aria-label": "Step",
      value: from === to && from,
      onchange,
    }),
  );
}

function newFilter(table, params) {
  const select = (label, values) =>
    h(
      "select",
      { "aria-label": label },
      values.map((value) => h("option", {}, value)),
    );
  const names = table.columns.map(({ name }) => name);
  const [column, test] = [select("Column", names), select("Test", TESTS)];
  const value = h("input", { "aria-label": "Value", placeholder: "value", size: 10, required: true });
  test.onchange = () => (value.disabled = !takesValue(test.value));
  const onsubmit = (event) => {
    event.preventDefault();
    go(
      withFilters([
        ...filtersOf(params),
        [names[column.selectedIndex], test.value, value.disabled ? null : value.value],
      ]),
    );
  };
  return h(
    "details.new-filter",
    {},
    h("summary.chip", {}, "+ Filter"),
    h("form", { onsubmit }, column, test, value, h("button", {}, "Add")),
  );
}

function filterText([name, test, value]) {
  if (Array.isArray(value)) return `${name} is none of ${value.length} others`;
  return [name, test, typeof value === "number" ? number(value) : value].filter((part) => part != null).join(" ");
}

/** Leads from one log's examples to those of the log before or after it, under the same filters. */
function stepArrows(table, params) {
  if (params.split == null || params.to == null) return null;
  const stored = table.steps.filter(({ split }) => split === params.split).map(({ step }) => step);
  const isWindow = params.split === "train" && table.run.windowEnds.length > 0;
  const ends = isWindow ? table.run.windowEnds : stored;
  const where = filtersAtAnyStep(params);
  const arrow = (text, step) =>
    step != null && h("a.chip", { href: narrowed(behind(table.run, params.split, step, where)) }, text);
  const last = Number(params.to);
  return [
    arrow(
      "← Earlier",
      ends.findLast((end) => end < last),
    ),
    arrow(
      "Later →",
      ends.find((end) => end > last),
    ),
  ];
}

export function filterChips(table, params, finding) {
  const chip = (text, href) => h("a.chip.on", { href, title: "Remove this filter" }, text);
  const filters = filtersOf(params);
  return h(
    "div.chips",
    {},
    (params.from ?? params.to) != null &&
      chip(stepsText(numberOf(params.from), numberOf(params.to)), narrowed({ from: null, to: null })),
    stepArrows(table, params),
    params.q != null && chip(`“${params.q}”`, narrowed({ q: null })),
    params.finding != null && chip(finding?.title ?? "an earlier finding", narrowed({ finding: null })),
    filters.map((filter, index) => chip(filterText(filter), withFilters(filters.toSpliced(index, 1)))),
    newFilter(table, params),
  );
}
