// One instrument: its title, charts, legend, remarks, and the sentence on how to read it.

import { element, fill, setText } from "./dom.js";
import { colorKey, legendKey } from "./legend.js";
import { received } from "./numbers.js";
import { Plot } from "./plot.js";
import { canPlace, fitted, forward, inverse } from "./scales.js";

const ROW_PIXELS = 19;

function hasValueAxis(chart) {
  return Boolean(chart?.timed) && !chart.y.names.length;
}

/** What the y axis has to hold: the values in the window, and a line's next one on either side. */
function visibleValues(chart, [first, last]) {
  return chart.marks.flatMap((mark) => {
    if (mark.kind === "rule") return [mark.y];
    if (!mark.x) return [];
    const reach = mark.kind === "points" ? 0 : 1;
    const isNear = (_, i) =>
      (mark.x[i + reach] ?? mark.x[i]) >= first && (mark.x[i - reach] ?? mark.x[i]) <= last;
    const values = mark.kind === "band" ? [mark.low, mark.high] : [mark.y];
    // A band that was cut off at the bottom of the axis says nothing on how far down it goes.
    return values
      .flatMap((part) => part.filter(isNear).map(received))
      .filter((v) => canPlace(chart.y, v) && v !== chart.y.limits[0]);
  });
}

function framed(chart, { window, logSteps, isLog, isFitted }) {
  if (!chart.timed) return chart;
  const x = { ...chart.x, scale: logSteps ? "symlog" : "linear" };
  if (window) {
    // A spike on the window's last step must not be cut in half by the frame.
    const [first, last] = window.map((step) => forward(x, step));
    const room = 0.02 * (last - first);
    x.limits = [inverse(x, first - room), inverse(x, last + room)];
  }
  const wasLog = chart.y.scale !== "linear";
  if (!hasValueAxis(chart) || ((isLog ?? wasLog) === wasLog && (!window || isFitted)))
    return { ...chart, x };
  return { ...chart, x, y: fitted(chart.y, visibleValues(chart, x.limits), isLog ?? wasLog) };
}

export class Card {
  constructor(name, actions) {
    Object.assign(this, { name, actions, plots: [] });
    this.title = element("h3");
    this.readout = element("span.readout");
    this.logButton = element(
      "button.small",
      { title: "Logarithmic values", onclick: () => this.toggleLog() },
      "log",
    );
    this.growButton = element(
      "button.small",
      { title: "Enlarge", "aria-pressed": "false", onclick: () => this.toggleSize() },
      "⤢",
    );
    [this.charts, this.legend, this.message, this.remarks, this.caption] = [
      "div.charts",
      "div.legend",
      "p.message",
      "p.remarks",
      "p.caption",
    ].map((selector) => element(selector));
    const header = element("header", {}, this.title, this.readout, this.logButton, this.growButton);
    this.node = element(
      "section.card.instrument",
      { "data-name": name },
      header,
      this.legend,
      this.charts,
      this.message,
      this.remarks,
      this.caption,
    );
  }

  remove() {
    this.plots.forEach((plot) => plot.remove());
    this.node.remove();
  }

  toggleLog() {
    this.actions.setLog(this.name, this.logButton.ariaPressed !== "true");
  }

  toggleSize() {
    this.growButton.ariaPressed = this.node.classList.toggle("enlarged");
    this.node.scrollIntoView({ block: "nearest" });
  }

  /** `panel` covers the whole run. `zoomed` and `moment` are its variants, where there are any. */
  show({ panel, zoomed, moment, window, logSteps, isLog, isFitted, cursor, theme }) {
    const inputs = [panel, zoomed, moment, String(window), logSteps, isLog, theme];
    if (!this.inputs?.every((input, i) => input === inputs[i])) {
      this.inputs = inputs;
      const detail = zoomed?.charts.length === panel.charts.length ? zoomed : null;
      const charts = panel.charts
        .map((chart, i) => (chart.timed ? (detail ?? panel) : (moment ?? panel)).charts[i])
        .filter(Boolean);
      this.showCharts(
        charts,
        { window, logSteps, isLog, isFitted: isFitted && Boolean(detail) },
        panel.title,
      );
      this.showTexts(
        panel,
        moment ?? panel,
        (charts.some((chart) => chart.timed) ? detail : moment) ?? panel,
      );
    }
    this.plots.forEach((plot) => plot.setCursor(cursor));
  }

  showCharts(charts, framing, title) {
    this.plots.splice(charts.length).forEach((plot) => plot.remove());
    charts.forEach((chart, i) => {
      this.plots[i] ??= new Plot(this.actions);
      if (!this.plots[i].node.parentNode) this.charts.append(this.plots[i].node);
      this.plots[i].show(framed(chart, framing));
      this.plots[i].node.ariaLabel = `Chart of ${title}`;
    });
    const scaled = this.plots.map((plot) => plot.chart).find(hasValueAxis);
    this.logButton.hidden = !scaled;
    this.logButton.ariaPressed = scaled?.y.scale !== "linear";
    this.logButton.ariaLabel = `Logarithmic values for ${title}`;
    this.growButton.ariaLabel = `Enlarge ${title}`;
    this.growButton.hidden = this.charts.hidden = !charts.length;
    const rows = Math.max(0, ...charts.map((chart) => chart.y.names.length));
    this.node.style.setProperty("--rows-height", `${rows * ROW_PIXELS + 30}px`);
  }

  showTexts(panel, now, drawn) {
    const charts = this.plots.map((plot) => plot.chart);
    const maps = charts.filter((chart) => chart.marks.some((mark) => mark.kind === "heatmap"));
    const keys = [...drawn.legend, ...charts.flatMap((chart) => chart.milestones)];
    fill(
      this.legend,
      maps.map((chart) => colorKey(chart.color)),
      keys.map(legendKey),
    );
    setText(this.title, (this.title.title = panel.title));
    setText(this.readout, now.readout);
    setText(this.message, charts.length ? "" : now.message);
    setText(this.remarks, now.remarks.join(" · "));
    setText(this.caption, panel.caption);
  }
}
