// Loss and accuracy by epoch. After a restart the first run stays behind, dotted.

import { byId, element, fill } from "../static/dom.js";
import { markColor, themed } from "../static/theme.js";

const TRAINING = "#0072b2";
const VALIDATION = "#e69f00";
// Beyond this the loss has exploded. Below, a log axis would flatten a rising validation loss.
const LARGEST_LINEAR = 30;

/** `first` is the observation of the broken run, or null while that is the one on show. */
export function drawCurves(now, first) {
  const both = (key, name, color) => [
    ...(first ? [curve(first[key], `${name}, at first`, color, true)] : []),
    curve(now[key], name, color, false),
  ];
  const losses = [...both("training_loss_history", "training", TRAINING), ...both("val_loss_history", "validation", VALIDATION)];
  const accuracies = both("val_accuracy_history", "validation", VALIDATION);
  const epochs = (first ?? now).val_loss_history.length;
  const axis = lossAxis(losses, now);
  draw("loss", losses, epochs, axis, lostEpochs(now.training_loss_history));
  draw("accuracy", accuracies, epochs, { range: [0, 1.04], tickformat: ".0%", dtick: 0.25 });

  const isOffScale = first?.val_loss_history.every((loss) => loss === null || loss > axis.range?.[1]);
  const past = (name) => first && key(name, themed("muted"), "dotted");
  const pastLoss = past(isOffScale ? "first run, off scale" : "first run");
  fill(byId("loss-legend"), key("training", markColor(TRAINING)), key("validation", markColor(VALIDATION)), pastLoss);
  fill(byId("accuracy-legend"), past("first run"));
}

function key(name, color, style = "solid") {
  return element("span", { style: { "--line": `2px ${style} ${color}` } }, name);
}

function lossAxis(traces, now) {
  const largest = Math.max(...now.training_loss_history, ...now.val_loss_history);
  const values = traces.flatMap((trace) => trace.y).filter((value) => value > 0);
  if (largest > LARGEST_LINEAR) {
    const decades = Math.log10(Math.max(...values) / Math.min(...values));
    return { type: "log", exponentformat: "e", dtick: Math.max(1, Math.ceil(decades / 5)) };
  }
  // An exploded first run must not squash the repaired one.
  const top = Math.max(...values) > LARGEST_LINEAR ? largest : Math.max(...values);
  return { range: [0, 1.08 * Math.max(top, 1)] };
}

function lostEpochs(losses) {
  const [from, to] = [losses.indexOf(null) + 0.5, losses.lastIndexOf(null) + 1.5];
  if (from < 0) return {};
  const color = themed("error");
  return {
    shapes: [{ type: "rect", x0: from, x1: to, yref: "paper", y0: 0, y1: 1, fillcolor: color, opacity: 0.08, line: { width: 0 } }],
    annotations: [{ text: "not finite", x: (from + to) / 2, yref: "paper", y: 0.5, showarrow: false, font: { color, size: 12 } }],
  };
}

function curve(values, name, color, isPast) {
  return {
    x: values.map((_, index) => index + 1),
    y: values,
    name,
    mode: isPast ? "lines" : "lines+markers",
    line: { color: markColor(color), width: isPast ? 1.5 : 2, dash: isPast ? "dot" : "solid" },
    marker: { size: 4 },
    hovertemplate: "%{y:.3g}",
  };
}

function draw(id, traces, epochs, yaxis, marks = {}) {
  const axis = { gridcolor: themed("grid"), zerolinecolor: themed("border"), fixedrange: true, ticklabelstandoff: 4 };
  const layout = {
    margin: { l: 56, r: 16, t: 8, b: 42 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: themed("font"), size: 11, color: themed("muted") },
    hovermode: "x unified",
    hoverlabel: { bgcolor: themed("card"), bordercolor: themed("border"), font: { color: themed("text") } },
    showlegend: false,
    xaxis: { ...axis, title: { text: "epoch", standoff: 4, font: { size: 11 } }, range: [0.5, epochs + 0.5] },
    yaxis: { ...axis, ...yaxis },
    ...marks,
  };
  Plotly.react(byId(id), traces, layout, { displayModeBar: false, responsive: true });
}
