// One chart in its box: the Plotly figure, and the pointer's crosshair, clicks and drags.

import { element, plotlyText } from "./dom.js";
import { forward, inverse, ticks } from "./scales.js";
import { themed } from "./theme.js";
import { hideTooltip, showValuesAt } from "./tooltip.js";
import { tracesOf } from "./traces.js";

const FONT_SIZE = 11;
const MARGINAL = 0.12;
const SHORTEST_DRAG = 6;
const ruler = document.createElement("canvas").getContext("2d");
const plots = new Set();
const waiting = new Set();
let isDrawing = false;
let isPrinting = false;

const plotly = new Promise((resolve) => {
  if (window.Plotly) resolve();
  else document.getElementById("plotly").addEventListener("load", resolve);
});

// Only what can be seen is drawn, and one chart at a time, so that the page stays responsive.
const watchSight = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) target.plot.setInSight(isIntersecting);
}, { rootMargin: "120px" });
const watchSize = new ResizeObserver((entries) => entries.forEach(({ target }) => target.plot.redraw()));

async function drawWaiting() {
  if (isDrawing) return;
  isDrawing = true;
  try {
    await plotly;
    for (const plot of waiting) {
      waiting.delete(plot);
      await plot.draw().catch(reportError);
      await new Promise((resolve) => setTimeout(resolve));
    }
  } finally {
    isDrawing = false;
  }
}

addEventListener("beforeprint", () => {
  isPrinting = true;
  plots.forEach((plot) => plot.draw());
  isPrinting = false;
});

function width(text) {
  ruler.font = `${FONT_SIZE}px ${themed("font")}`;
  return ruler.measureText(text).width;
}

/** The end of a name tells it from its neighbours. */
function shortened(name, room) {
  let letters = [...name].slice(-80);
  if (width(name) <= room) return name;
  while (letters.length > 1 && width(`…${letters.join("")}`) > room) letters = letters.slice(1);
  return `…${letters.join("")}`;
}

function axisLayout(axis, labels, hasGrid) {
  return {
    type: "linear", fixedrange: true, layer: "below traces", zeroline: false, showline: true, showgrid: hasGrid,
    range: axis.limits.map((limit) => forward(axis, limit)),
    tickmode: "array", tickangle: 0, ticks: "outside", ticklen: 3, ticklabeloverflow: "allow",
    tickvals: labels.map(([at]) => at),
    ticktext: labels.map(([, text]) => plotlyText(text)),
    linecolor: themed("border"), tickcolor: themed("border"), gridcolor: themed("grid"),
  };
}

export class Plot {
  /** `actions` has zoom(window or null) and pick(step). */
  constructor(actions) {
    this.figure = element("div.figure");
    this.labels = [element("span.x-label"), element("span.y-label")];
    [this.cursor, this.crosshair, this.selection] = ["cursor", "crosshair", "selection"].map((name) => element(`div.${name}`, { hidden: true }));
    this.surface = element("div.surface", {}, this.cursor, this.crosshair, this.selection);
    this.node = element("div.plot", { role: "img", "aria-busy": "true" }, this.figure, this.labels, this.surface);
    this.node.plot = this;
    this.listen(actions);
    plots.add(this);
    watchSight.observe(this.node);
    watchSize.observe(this.node);
  }

  remove() {
    [plots, waiting].forEach((set) => set.delete(this));
    [watchSight, watchSize].forEach((observer) => observer.unobserve(this.node));
    window.Plotly?.purge(this.figure);
    this.node.remove();
  }

  show(chart) {
    this.chart = chart;
    this.node.classList.toggle("square", chart.square);
    this.node.classList.toggle("timed", chart.timed);
    this.redraw();
  }

  setInSight(isInSight) {
    this.isInSight = isInSight;
    if (this.isStale) this.redraw();
  }

  redraw() {
    this.isStale = true;
    this.node.setAttribute("aria-busy", "true");
    if (!this.isInSight || !this.chart) return;
    waiting.add(this);
    drawWaiting();
  }

  async draw() {
    const { chart } = this;
    const { clientWidth, clientHeight } = this.node;
    if (!clientWidth || (isPrinting && !this.isStale)) return;
    this.isStale = false;
    const map = chart.marks.find((mark) => mark.kind === "heatmap");
    const share = map?.marginals ? 1 - MARGINAL : 1;
    const margin = { t: 8, r: 14, b: chart.timed ? 22 : 37, pad: 0 };
    const shorter = chart.square ? Math.min(clientHeight, clientWidth) : clientHeight;
    const room = Math.min(0.3 * clientWidth, 220);
    const up = ticks(chart.y, (shorter - margin.t - margin.b) * share, () => (chart.y.names.length ? 12 : 22))
      .map(([at, text]) => [at, chart.y.names.length ? shortened(text, room) : text]);
    margin.l = Math.ceil(Math.max(4, ...up.map(([, text]) => width(text)))) + 8 + (chart.y.label ? 17 : 0);
    let [across, high] = [clientWidth - margin.l - margin.r, clientHeight - margin.t - margin.b];
    if (chart.square) {
      const side = Math.min(across, high);
      margin.t += (high - side) / 2;
      margin.b += (high - side) / 2;
      margin.r += across - side;
      across = high = side;
    }
    const isBare = Boolean(map) || chart.square;
    const isSideways = chart.y.names.length > 0 || chart.y.ticks === "none";
    const layout = {
      width: clientWidth, height: clientHeight, margin, showlegend: false,
      paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: themed("font"), size: FONT_SIZE, color: themed("muted") },
      xaxis: { ...axisLayout(chart.x, ticks(chart.x, across * share, (text) => width(text) + 18), !isBare && isSideways && !chart.timed), domain: [0, share] },
      yaxis: { ...axisLayout(chart.y, up, !isBare && (!isSideways || chart.timed)), domain: [0, share] },
    };
    if (share < 1) {
      layout.xaxis2 = { visible: false, range: [-0.1, 1], domain: [share, 1], anchor: "y" };
      layout.yaxis2 = { visible: false, range: [-0.1, 1], domain: [share, 1], anchor: "x" };
    }
    const box = { left: margin.l, top: margin.t + high * (1 - share), width: across * share, height: high * share };
    Object.entries(box).forEach(([side, pixels]) => this.node.style.setProperty(`--${side}`, `${pixels}px`));
    [this.labels[0].textContent, this.labels[1].textContent] = [chart.timed ? "" : chart.x.label, chart.y.label];
    this.drawn = chart;
    this.mark(this.cursor, this.cursorStep);
    await Plotly.react(this.figure, tracesOf(chart), layout, { staticPlot: true, typesetMath: false });
    if (!this.isStale) this.node.setAttribute("aria-busy", "false");
  }

  /** An upright line at `step`, or none for null. */
  setCursor(step) {
    this.cursorStep = step;
    this.mark(this.cursor, step);
  }

  mark(line, step) {
    const axis = this.drawn?.timed && step != null && this.drawn.x;
    const [first, last] = axis ? axis.limits.map((limit) => forward(axis, limit)) : [];
    const share = axis ? (forward(axis, step) - first) / (last - first) : NaN;
    line.hidden = !(share >= 0 && share <= 1);
    line.style.left = `${100 * share}%`;
  }

  /** Where the pointer is, in shares of the plotting area and in the chart's own units. */
  locate(event) {
    const box = this.surface.getBoundingClientRect();
    const shares = [(event.clientX - box.left) / box.width, (box.bottom - event.clientY) / box.height].map((s) => Math.min(1, Math.max(0, s)));
    const [x, y] = [this.drawn.x, this.drawn.y].map((axis, i) => {
      const [first, last] = axis.limits.map((limit) => forward(axis, limit));
      return inverse(axis, first + shares[i] * (last - first));
    });
    return { x, y, share: shares[0], pixel: shares[0] * box.width, width: box.width };
  }

  listen({ zoom, pick }) {
    let start = null;
    const on = (type, handle) => this.surface.addEventListener(type, (event) => this.drawn && handle(event, this.locate(event)));
    const endDrag = () => {
      start = null;
      this.selection.hidden = true;
    };
    on("pointerdown", (event, at) => {
      if (!this.drawn.timed || event.button) return;
      start = at;
      this.surface.setPointerCapture(event.pointerId);
    });
    on("pointermove", (event, at) => {
      showValuesAt(this.drawn, at, event);
      if (this.drawn.timed) plots.forEach((plot) => plot.mark(plot.crosshair, at.x));
      if (!start) return;
      this.selection.hidden = false;
      this.selection.style.left = `${Math.min(start.pixel, at.pixel)}px`;
      this.selection.style.width = `${Math.abs(at.pixel - start.pixel)}px`;
    });
    on("pointerup", (_, at) => {
      if (start && Math.abs(at.pixel - start.pixel) < SHORTEST_DRAG) pick(at.x);
      else if (start) zoom([Math.min(start.x, at.x), Math.max(start.x, at.x)]);
      endDrag();
    });
    on("pointercancel", endDrag);
    on("dblclick", () => this.drawn.timed && zoom(null));
    on("pointerleave", () => {
      hideTooltip();
      plots.forEach((plot) => plot.mark(plot.crosshair, null));
    });
  }
}
