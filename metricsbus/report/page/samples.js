// The sample browser. A table is unpacked when it is first needed.

const PAGE_ROWS = 50;
const ALL = "all";
const TEXTS = ["prompt", "completion", "chosen", "rejected"];

function options(select, entries, wanted = select.value) {
  select.replaceChildren(...entries.map(([value, label]) => element("option", { value }, label)));
  if (entries.some(([value]) => String(value) === String(wanted))) select.value = wanted;
}

// Numbers come before text, and empty cells last in either direction.
function compare(a, b, direction) {
  if (a == null || b == null) return (a == null) - (b == null);
  if ((typeof a === "string") !== (typeof b === "string")) return typeof a === "string" ? direction : -direction;
  return a < b ? -direction : a > b ? direction : 0;
}

class Samples {
  constructor(runs, scales) {
    Object.assign(this, { runs, scales, page: 0, sort: null, rows: [], turn: 0, stepChosen: false });
    const first = Math.max(0, runs.findIndex((run) => run.tables.length));
    options(byId("run"), runs.map((run, index) => [index, run.name]), first);
    byId("run").parentNode.hidden = runs.length === 1;
    options(byId("score"), [...Object.entries(scales).map(([name, [label]]) => [name, label]), ["", "nothing"]], "logprob");
    byId("run").onchange = byId("split").onchange = () => this.choose();
    byId("step").onchange = () => {
      this.stepChosen = true;
      this.refresh();
    };
    byId("search").oninput = () => {
      if (!this.stepChosen) byId("step").value = ALL;
      this.refresh();
    };
    byId("score").onchange = () => this.show();
    byId("previous").onclick = () => this.show(this.page - 1);
    byId("next").onclick = () => this.show(this.page + 1);
  }

  tables() {
    return this.runs[byId("run").value].tables.filter((table) => table.split === byId("split").value);
  }

  // Fills the menus for the chosen run, and shows the table nearest to `step`, or else the latest.
  choose(split = byId("split").value || "train", step = this.stepChosen ? byId("step").value : undefined) {
    const splits = unique(this.runs[byId("run").value].tables.map((table) => table.split));
    options(byId("split"), splits.map((name) => [name, name]), splits.includes(split) ? split : splits.find((name) => name.startsWith(split)));
    const steps = unique(this.tables().map((table) => table.step)).sort((a, b) => b - a);
    const nearest = [...steps].sort((a, b) => Math.abs(a - step) - Math.abs(b - step) || 0)[0];
    const all = step === ALL || (step === undefined && byId("search").value);
    options(byId("step"), [[ALL, "all steps"], ...steps.map((value) => [value, number(value)])], all ? ALL : nearest);
    return this.refresh();
  }

  jump(run, split, step) {
    if (!this.runs[run].tables.length) return;
    byId("run").value = run;
    byId("search").value = "";
    this.stepChosen = true;
    this.choose(split, step);
    showTab("samples");
  }

  load(table) {
    table.loaded ??= unpack(table.rows).then((rows) => rows.map((cells, index) => (
      { table, index, cells: new Map([["step", table.step], ...Object.entries(cells)]) }
    )));
    return table.loaded;
  }

  async refresh() {
    const turn = ++this.turn;
    byId("rows").setAttribute("aria-busy", true);
    byId("found").textContent = "Loading…";
    const step = byId("step").value;
    const tables = this.tables().filter((table) => step === ALL || table.step === Number(step));
    const rows = (await Promise.all(tables.reverse().map((table) => this.load(table)))).flat();
    if (turn !== this.turn) return;
    const names = new Map();
    for (const row of rows) {
      for (const [name, cell] of row.cells) names.set(name, (names.get(name) ?? true) && typeof cell !== "string");
    }
    const rank = (name) => (name === "step" ? -1 : TEXTS.includes(name) ? TEXTS.indexOf(name) : TEXTS.length);
    this.columns = [...names].sort(([a], [b]) => rank(a) - rank(b));
    const wanted = byId("search").value.toLowerCase();
    const matches = (row) => (row.text ??= visible([...row.cells.values()].slice(1).join("\n")).toLowerCase()).includes(wanted);
    this.total = rows.length;
    this.rows = wanted ? rows.filter(matches) : rows;
    if (this.sort) {
      const { name, direction } = this.sort;
      this.rows.sort((a, b) => compare(a.cells.get(name), b.cells.get(name), direction));
    }
    return this.show(0);
  }

  async show(page = this.page) {
    const turn = this.turn;
    this.page = page;
    byId("rows").setAttribute("aria-busy", true);
    const start = page * PAGE_ROWS;
    const rows = this.rows.slice(start, start + PAGE_ROWS);
    const views = await Promise.all(rows.map(async ({ table, index }) => (
      table.tokens ? (await (table.views ??= unpack(table.tokens)))[index] : null
    )));
    if (turn !== this.turn || page !== this.page) return;
    const scale = this.scales[byId("score").value];
    const ranges = scale ? [`< ${scale[1][0]}`, ...scale[1].map((bound) => `≥ ${bound}`)] : [];
    byId("scale").replaceChildren(...ranges.map((text, i) => element("span", { style: `background: ${scale[2][i]}` }, text)));
    byId("rows").replaceChildren(
      element("thead", {}, element("tr", {}, ...this.columns.map((column) => this.heading(...column)))),
      element("tbody", {}, ...rows.map((row, i) => this.row(row, views[i]))));
    byId("previous").disabled = page === 0;
    byId("next").disabled = start + PAGE_ROWS >= this.rows.length;
    const range = rows.length ? `Rows ${number(start + 1)} to ${number(start + rows.length)} of ${number(this.rows.length)}` : "No rows";
    const searched = byId("search").value ? ` that match, among ${number(this.total)}` : "";
    byId("found").textContent = this.total ? range + searched : "This run has logged no samples.";
    byId("rows").setAttribute("aria-busy", false);
  }

  heading(name, numeric) {
    const direction = this.sort?.name === name ? this.sort.direction : 0;
    const onclick = () => {
      this.sort = { name, direction: -direction || 1 };
      this.refresh();
    };
    const node = element("th", { className: numeric ? "number" : "" }, element("button", { onclick }, name));
    if (direction) node.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    return node;
  }

  row(row, views) {
    const node = element("tr", {}, ...this.columns.map(([name, numeric]) => {
      const cell = row.cells.get(name) ?? "";
      const text = typeof cell === "number" && !Number.isInteger(cell) ? number(cell, 5) : String(cell);
      if (numeric) return element("td", { className: "number", title: String(cell) }, text);
      const view = byId("score").value && views && Object.hasOwn(views, name) ? views[name] : null;
      const className = TEXTS.includes(name) || text.length > 40 ? "long" : "";
      return element("td", { className }, element("div", {}, ...(view ? this.tokens(view) : [text])));
    }));
    node.onclick = () => getSelection().isCollapsed && node.classList.toggle("open");
    return node;
  }

  tokens(view) {
    const score = byId("score").value;
    const [, bounds, colours] = this.scales[score];
    return view.text.map((text, i) => {
      const known = Object.entries(this.scales).filter(([name]) => view[name]?.[i] != null);
      const span = element("span", { title: known.map(([name, [label]]) => `${label} ${view[name][i]}`).join("\n") }, text);
      const value = view[score]?.[i];
      if (value != null) span.style.background = colours[bounds.filter((bound) => value >= bound).length];
      return span;
    });
  }
}
