// A card for each chart. A chart is drawn when it comes into view.

const COLOURS = ["#2563d9", "#e2761b", "#15966b", "#9b4dca", "#d6407f", "#0e9bb5", "#8a6d3b", "#5f6b7a", "#9aa00f", "#3b3fa5"];
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const HEADLINES = [
  "reward", "rewards/accuracies", "rewards/margins", "pass_at_1", "loss", "kl", "rewards/chosen", "rewards/rejected",
  "entropy", "completions/mean_length",
];
// The order of the sections. Those of a user's own keys stand at the "*".
const FAMILIES = ["nonfinite", "overview", "rewards", "groups", "pairs", "*", "other", "clip_ratio", "throughput"];
const family = (key) => (HEADLINES.includes(key) ? "overview" : key.includes("/") ? key.split("/")[0] : "other");
const cycle = (items, index) => items[index % items.length];
const forPlotly = (text) => visible(text).replace(/[&<>%$]/g, (mark) => `&#${mark.charCodeAt(0)};`);

class Curves {
  constructor(runs, onPoint) {
    Object.assign(this, { runs, onPoint, cards: new Map() });
    const splits = unique(["train", ...runs.flatMap((run) => run.series.map((series) => series.split))]);
    const values = unique(runs.flatMap((run) => run.series.flatMap((series) => series.slice ?? []))).sort();
    const charts = new Map();
    runs.forEach((run, index) => {
      for (const series of [...run.series].sort((a, b) => splits.indexOf(a.split) - splits.indexOf(b.split))) {
        const sliced = series.slice !== undefined;
        const split = splits.indexOf(series.split);
        const parts = [runs.length > 1 && run.name, sliced ? series.slice : series.split, series.stock && "stock"];
        const [colour, dash] = sliced ? [values.indexOf(series.slice), index] : runs.length > 1 ? [index, split] : [split, 0];
        const look = { colour: cycle(COLOURS, colour), dash: series.stock ? "dot" : cycle(DASHES, dash) };
        if (!charts.has(series.chart)) charts.set(series.chart, []);
        charts.get(series.chart).push({ ...series, ...look, run, sliced, name: parts.filter(Boolean).join(" · "), shown: true });
      }
    });
    this.observer = new IntersectionObserver((changes) => {
      for (const change of changes) this.cards.get(change.target).inView = change.isIntersecting;
      this.drawDue();
    });
    this.arrange(charts);
    byId("filter").oninput = () => this.filter();
    byId("counts").onchange = byId("smoothing").onchange = () => this.redraw();
    addEventListener("resize", () => this.redraw());
  }

  arrange(charts) {
    const rank = (title) => {
      const [{ key }] = charts.get(title);
      return FAMILIES.indexOf(FAMILIES.includes(family(key)) ? family(key) : "*") * 100 + HEADLINES.indexOf(key);
    };
    const titles = [...charts.keys()].sort((a, b) => rank(a) - rank(b) || a.localeCompare(b, "en", { numeric: true }));
    const grids = new Map();
    for (const title of titles) {
      const lines = charts.get(title);
      const [tab, group] = [lines[0].sliced ? "slices" : "curves", family(lines[0].key)];
      if (!grids.has(`${tab}/${group}`)) {
        grids.set(`${tab}/${group}`, element("div", { className: "grid" }));
        byId(tab).append(element("div", { className: "group" }, element("h2", {}, group), grids.get(`${tab}/${group}`)));
      }
      grids.get(`${tab}/${group}`).append(this.card(title, lines));
    }
    const empty = { curves: "No metrics have been logged yet.", slices: 'No slices. MetricsBus(slice_by="column") adds them.' };
    for (const [tab, text] of Object.entries(empty)) {
      if (!byId(tab).children.length) byId(tab).append(element("p", { className: "empty" }, text));
    }
  }

  card(title, lines) {
    const kinds = unique(lines.filter((line) => !line.stock).flatMap((line) => line.exactness)).sort();
    const badges = kinds.map((kind) => element("span", { className: `badge ${kind}` }, kind));
    const card = { title, lines, plot: element("div", { className: "plot" }), due: true, inView: false };
    for (const line of lines) {
      const count = line.n.at(-1) === null ? "" : `n = ${number(line.n.at(-1))}`;
      const stroke = element("i");
      Object.assign(stroke.style, { borderTopColor: line.colour, borderTopStyle: { solid: "solid", dot: "dotted" }[line.dash] ?? "dashed" });
      line.button = element("button", { title: `At step ${line.x.at(-1)}. Click to hide or show.` },
        stroke, element("span", {}, line.name), element("b", {}, number(line.y.at(-1))), element("span", {}, count));
      line.button.onclick = () => {
        line.button.setAttribute("aria-pressed", (line.shown = !line.shown));
        this.draw(card);
      };
    }
    const node = element("article", { className: "card" },
      element("h3", {}, element("span", {}, title), element("span", {}, ...badges)),
      card.plot,
      element("div", { className: "legend" }, ...lines.map((line) => line.button)));
    node.dataset.chart = title;
    this.cards.set(node, card);
    this.observer.observe(node);
    return node;
  }

  filter() {
    const wanted = byId("filter").value.toLowerCase();
    for (const [node, card] of this.cards) node.hidden = !card.title.toLowerCase().includes(wanted);
    for (const group of document.querySelectorAll(".group")) group.hidden = !group.querySelector(".card:not([hidden])");
  }

  redraw() {
    for (const card of this.cards.values()) card.due = true;
    this.drawDue();
  }

  drawDue() {
    for (const card of this.cards.values()) if (card.due && card.inView) this.draw(card);
  }

  draw(card) {
    card.due = false;
    for (const line of card.lines) line.button.hidden = !line.run.shown;
    const lines = card.lines.filter((line) => line.shown && line.run.shown);
    const alerts = unique(lines.map((line) => line.run)).flatMap((run) => run.alerts);
    const axis = { gridcolor: "#eef0f4", zeroline: false, automargin: true, exponentformat: "SI" };
    const layout = {
      margin: { l: 40, r: 8, t: 14, b: 22 },
      font: { family: "system-ui, sans-serif", size: 11, color: "#626c7d" },
      showlegend: false,
      hovermode: "x unified",
      hoverlabel: { bgcolor: "#fff", bordercolor: "#cfd4de", font: { color: "#1c2330" }, namelength: -1 },
      width: card.plot.clientWidth,
      height: card.plot.clientHeight,
      uirevision: String(byId("counts").checked),
      xaxis: { ...axis, hoverformat: ",d" },
      yaxis: axis,
      shapes: alerts.map(({ step }) => (
        { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line: { color: "#c2372f", width: 1, dash: "dot" } }
      )),
      annotations: alerts.map(({ step, message }) => ({
        x: step, yref: "paper", y: 1, yshift: 13, showarrow: false, text: "▼", font: { color: "#c2372f", size: 10 },
        hovertext: message.split(/(.{40,}?\s)/).filter(Boolean).map(forPlotly).join("<br>"),
      })),
    };
    const first = !card.plot.data;
    Plotly.react(card.plot, lines.flatMap((line) => this.traces(line)), layout, { displayModeBar: false, showTips: false });
    if (first) {
      // A double click, which resets the zoom, begins as a click.
      let pending;
      card.plot.on("plotly_doubleclick", () => setTimeout(() => clearTimeout(pending)));
      card.plot.on("plotly_click", ({ points: [point] }) => {
        clearTimeout(pending);
        pending = setTimeout(() => this.onPoint(...point.data.meta, point.x), 350);
      });
    }
  }

  traces(line) {
    const counts = byId("counts").checked;
    const weight = counts ? 0 : Number(byId("smoothing").value);
    const y = counts ? line.n : line.y;
    const smoothed = weight > 0 && y.length > 20;
    const base = { type: "scatter", x: line.x, line: { color: line.colour, dash: line.dash, width: y.length > 500 ? 1 : 1.8 } };
    const mixed = Array.isArray(line.exactness);
    const trace = {
      ...base,
      y,
      name: forPlotly(line.name),
      meta: [this.runs.indexOf(line.run), line.split],
      mode: y.length <= 40 ? "lines+markers" : "lines",
      marker: { size: 5 },
      opacity: smoothed ? 0.2 : line.stock ? 0.55 : 1,
      customdata: line.n.map((n) => n ?? "unknown"),
      text: mixed ? line.exactness.map(forPlotly) : Array(y.length).fill(forPlotly(line.exactness)),
      hovertemplate: counts ? "n = %{y}" : "%{y:.6~g} (n = %{customdata}, %{text})",
    };
    if (line.stderr && !counts) trace.error_y = { array: line.stderr, color: line.colour, thickness: 1, width: 2 };
    if (!smoothed) return [trace];
    let sum = 0, total = 0;
    const average = y.map((value) => (value === null ? null : (sum = sum * weight + value) / (total = total * weight + 1)));
    return [trace, { ...base, y: average, mode: "lines", hoverinfo: "skip" }];
  }
}
