// A Plotly chart with the page's own hover and click. Plotly only draws: it is given no text from a run.

import { fill, h } from "base/dom";
import { go } from "base/route";

const MARGIN = { l: 48, r: 12, t: 8, b: 24 };
const AXIS = {
  gridcolor: "rgba(128, 138, 158, 0.16)",
  zeroline: false,
  exponentformat: "SI",
  nticks: 7,
  ticklabelstandoff: 3,
};
/** A double click, which resets the zoom, begins as a click. */
const DOUBLE_CLICK_MILLISECONDS = 350;
/** In pixels, as Plotly has it. */
const SHORTEST_DRAG = 8;

/** The zoom of each chart, which outlasts new data and a visit to another view. */
const zooms = new Map();
const tip = document.body.appendChild(h("div.tip", { hidden: true, role: "tooltip" }));
for (const event of ["hashchange", "scroll"]) addEventListener(event, () => (tip.hidden = true));

const library = new Promise((resolve) => {
  if (window.Plotly) resolve();
  document.getElementById("plotly").addEventListener("load", resolve);
});

export class Plot {
  constructor(id, size = "") {
    this.id = id;
    this.draws = 0;
    this.canvas = h("div.canvas");
    this.ring = h("i.ring", { hidden: true });
    this.reset = h("button.reset", { hidden: true, onclick: (event) => this.resetZoom(event) }, "Reset zoom");
    this.node = h(
      `div.plot.${size}`,
      {
        onmousemove: (event) => this.hover(event),
        onmouseleave: () => this.hover(null),
        // Some releases of Plotly make up the click that follows, without the browser's count.
        onmousedown: (event) => (this.press = event),
        onclick: (event) => this.click(event),
      },
      this.canvas,
      this.ring,
      this.reset,
    );
    new ResizeObserver(() => this.width !== this.node.clientWidth && this.draw()).observe(this.node);
  }

  /**
   * `figure` has Plotly's `traces` and `layout`, and `targetAt(pointer)`, which says what lies under the pointer:
   * null, or {tip, href, ring: [left, top], trace}.
   */
  show(figure) {
    this.figure = figure;
    return this.draw();
  }

  async draw() {
    await library;
    if (!this.figure || !this.node.clientWidth) return;
    this.width = this.node.clientWidth;
    const { traces, layout } = this.figure;
    const zoom = zooms.get(this.id);
    const isFirst = !this.canvas.data;
    this.reset.hidden = !zoom;
    await Plotly.react(
      this.canvas,
      traces,
      {
        ...layout,
        // After a redraw that changes nothing, Plotly forgets an automatic range, and clicks would miss.
        datarevision: ++this.draws,
        width: this.width,
        height: this.node.clientHeight,
        margin: MARGIN,
        paper_bgcolor: "rgba(0, 0, 0, 0)",
        plot_bgcolor: "rgba(0, 0, 0, 0)",
        font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#7f899b" },
        showlegend: false,
        hovermode: false,
        dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
        xaxis: { ...AXIS, ...structuredClone(layout.xaxis), ...(zoom && { range: [...zoom.x] }) },
        yaxis: { ...AXIS, ...structuredClone(layout.yaxis), ...(zoom && { range: [...zoom.y] }) },
      },
      { displayModeBar: false, showTips: false, doubleClick: false, showAxisDragHandles: false },
    );
    if (isFirst) this.canvas.on("plotly_relayout", (change) => Object.keys(change).length && this.keepZoom());
  }

  get ranges() {
    const { xaxis, yaxis } = this.canvas.layout;
    return { x: [...xaxis.range], y: [...yaxis.range] };
  }

  keepZoom() {
    zooms.set(this.id, this.ranges);
    this.reset.hidden = false;
  }

  resetZoom(event) {
    event.stopPropagation();
    zooms.delete(this.id);
    this.draw();
  }

  /** The pointer in pixels from the corner of the axes and in the data's units, with the way from one to the other. */
  pointer(event) {
    const box = this.node.getBoundingClientRect();
    const [width, height] = [box.width - MARGIN.l - MARGIN.r, box.height - MARGIN.t - MARGIN.b];
    const [left, top] = [event.clientX - box.left - MARGIN.l, event.clientY - box.top - MARGIN.t];
    const {
      x: [x0, x1],
      y: [y0, y1],
    } = this.ranges;
    return {
      left,
      top,
      width,
      height,
      x: x0 + ((x1 - x0) * left) / width,
      y: y1 - ((y1 - y0) * top) / height,
      leftOf: (x) => (width * (x - x0)) / (x1 - x0),
      topOf: (y) => (height * (y1 - y)) / (y1 - y0),
    };
  }

  targetOf(event) {
    return event && this.canvas.layout && event.target !== this.reset
      ? this.figure.targetAt(this.pointer(event))
      : null;
  }

  hover(event) {
    const target = event?.buttons ? null : this.targetOf(event);
    tip.hidden = !target;
    this.ring.hidden = !target?.ring;
    this.node.classList.toggle("leads-on", Boolean(target?.href));
    this.emphasise(target?.trace);
    if (!target) return;
    if (target.ring) this.ring.style.translate = `${MARGIN.l + target.ring[0]}px ${MARGIN.t + target.ring[1]}px`;
    fill(tip, target.tip);
    const place = (at, size, room) => Math.max(4, at + 16 + size < room ? at + 16 : at - 16 - size);
    tip.style.left = `${place(event.clientX, tip.offsetWidth, document.documentElement.clientWidth)}px`;
    tip.style.top = `${place(event.clientY, tip.offsetHeight, innerHeight)}px`;
  }

  /** Fades every trace but those whose uid starts with `name`. */
  emphasise(name) {
    for (const trace of this.canvas.querySelectorAll(".scatterlayer .trace")) {
      trace.classList.toggle("faded", name != null && !trace.getAttribute("class").includes(`trace${name}`));
    }
  }

  click(event) {
    clearTimeout(this.pendingClick);
    const isZoomed = zooms.has(this.id);
    // In Firefox a drag, which zooms, ends in a click.
    if (Math.hypot(event.clientX - this.press?.clientX, event.clientY - this.press?.clientY) >= SHORTEST_DRAG) return;
    if (this.press?.detail > 1) return this.resetZoom(event);
    const href = this.targetOf(event)?.href;
    if (href) this.pendingClick = setTimeout(() => go(href), isZoomed ? DOUBLE_CLICK_MILLISECONDS : 0);
  }
}
