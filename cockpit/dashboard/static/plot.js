// One chart in its box: the Plotly figure, and the pointer's crosshair, clicks and drags.

import { element } from "./dom.js";
import { frameOf } from "./frame.js";
import { forward, inverse } from "./scales.js";
import { spikeAt } from "./spikes.js";
import { hideTooltip, showValuesAt } from "./tooltip.js";
import { tracesOf } from "./traces.js";

const SHORTEST_DRAG = 6;
const plots = new Set();
const waiting = new Set();
let isDrawing = false;

const plotly = new Promise((resolve) => {
  if (window.Plotly) resolve();
  else document.getElementById("plotly").addEventListener("load", resolve);
});

// Only what can be seen is drawn, and one chart at a time, so that the page stays responsive.
const watchSight = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) target.plot.setInSight(isIntersecting);
  },
  { rootMargin: "120px" },
);
const watchSize = new ResizeObserver((entries) =>
  entries.forEach(({ target }) => target.plot.redraw()),
);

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

addEventListener("beforeprint", () => plots.forEach((plot) => plot.draw()));

export class Plot {
  /** `actions` has zoom(window), unzoom(), pick(step) and showSpike(step). */
  constructor(actions) {
    this.figure = element("div.figure");
    this.labels = [element("span.x-label"), element("span.y-label")];
    [this.cursor, this.crosshair, this.selection] = ["cursor", "crosshair", "selection"].map(
      (name) => element(`div.${name}`, { hidden: true }),
    );
    this.surface = element("div.surface", {}, this.cursor, this.crosshair, this.selection);
    this.node = element(
      "div.plot",
      { role: "img", "aria-busy": "true" },
      this.figure,
      this.labels,
      this.surface,
    );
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
    if (!this.node.clientWidth || !this.isStale) return;
    this.isStale = false;
    const { layout, box } = frameOf(chart, this.node);
    Object.entries(box).forEach(([side, pixels]) =>
      this.node.style.setProperty(`--${side}`, `${pixels}px`),
    );
    [this.labels[0].textContent, this.labels[1].textContent] = [
      chart.timed ? "" : chart.x.label,
      chart.y.label,
    ];
    this.drawn = chart;
    this.mark(this.cursor, this.cursorStep);
    await Plotly.react(this.figure, tracesOf(chart), layout, {
      staticPlot: true,
      typesetMath: false,
    });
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
    const shares = [
      (event.clientX - box.left) / box.width,
      (box.bottom - event.clientY) / box.height,
    ].map((s) => Math.min(1, Math.max(0, s)));
    const [x, y] = [this.drawn.x, this.drawn.y].map((axis, i) => {
      const [first, last] = axis.limits.map((limit) => forward(axis, limit));
      return inverse(axis, first + shares[i] * (last - first));
    });
    const { width, height } = box;
    return { x, y, share: shares[0], pixel: shares[0] * width, width, height };
  }

  listen({ zoom, unzoom, pick, showSpike }) {
    let start = null;
    let isClick = false;
    const on = (type, handle) =>
      this.surface.addEventListener(
        type,
        (event) => this.drawn && handle(event, this.locate(event)),
      );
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
      this.surface.classList.toggle("on-spike", spikeAt(this.drawn, at) !== null);
      if (this.drawn.timed) plots.forEach((plot) => plot.mark(plot.crosshair, at.x));
      if (!start) return;
      this.selection.hidden = false;
      this.selection.style.left = `${Math.min(start.pixel, at.pixel)}px`;
      this.selection.style.width = `${Math.abs(at.pixel - start.pixel)}px`;
    });
    on("pointerup", (_, at) => {
      isClick = start !== null && Math.abs(at.pixel - start.pixel) < SHORTEST_DRAG;
      if (start && !isClick) zoom([Math.min(start.x, at.x), Math.max(start.x, at.x)]);
      endDrag();
    });
    on("click", (event, at) => {
      if (!isClick || event.detail > 1) return;
      const spike = spikeAt(this.drawn, at);
      if (spike === null) return pick(at.x);
      hideTooltip();
      showSpike(spike);
    });
    on("pointercancel", endDrag);
    on("dblclick", () => isClick && unzoom());
    on("pointerleave", () => {
      hideTooltip();
      plots.forEach((plot) => plot.mark(plot.crosshair, null));
    });
  }
}
