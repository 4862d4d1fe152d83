// Loss and accuracy by epoch. After a restart the first run stays behind, dotted.

import { byId, setText } from "../static/dom.js";
import { markColor, themed } from "../static/theme.js";

const TRAINING = "#0072b2";
const VALIDATION = "#e69f00";

/** `first` is the observation of the broken run, or null while that is the one on show. */
export function drawCurves(now, first) {
  const both = (key, name, color) => [
    ...(first ? [curve(first[key], `${name}, at first`, color, true)] : []),
    curve(now[key], name, color, false),
  ];
  const losses = [...both("training_loss_history", "training", TRAINING), ...both("val_loss_history", "validation", VALIDATION)];
  const values = losses.flatMap((trace) => trace.y).filter((value) => value > 0);
  const isWide = Math.max(...values) > 100 * Math.min(...values);
  const epochs = (first ?? now).val_loss_history.length;
  draw("loss", losses, epochs, isWide ? { type: "log", exponentformat: "power", dtick: decades(values) } : { rangemode: "tozero" });
  draw("accuracy", both("val_accuracy_history", "validation", VALIDATION), epochs, { range: [0, 1.03], tickformat: ".0%" });

  const lost = now.training_loss_history.indexOf(null);
  setText(byId("loss-note"), lost < 0 ? "" : `not finite from epoch ${lost + 1}`);
}

function decades(values) {
  return Math.ceil(Math.log10(Math.max(...values) / Math.min(...values)) / 5);
}

function curve(values, name, color, isPast) {
  return {
    x: values.map((_, index) => index + 1),
    y: values,
    name,
    mode: isPast ? "lines" : "lines+markers",
    line: { color: markColor(color), width: isPast ? 1.5 : 2, dash: isPast ? "dot" : "solid" },
    marker: { size: 4 },
    opacity: isPast ? 0.7 : 1,
    hovertemplate: "%{y:.3g}",
  };
}

function draw(id, traces, epochs, yaxis) {
  const axis = { gridcolor: themed("grid"), zeroline: false, fixedrange: true };
  const layout = {
    margin: { l: 52, r: 16, t: 26, b: 38 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: themed("font"), size: 11, color: themed("muted") },
    hovermode: "x unified",
    hoverlabel: { bgcolor: themed("card"), bordercolor: themed("border"), font: { color: themed("text") } },
    showlegend: true,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    xaxis: { ...axis, title: { text: "epoch", standoff: 4 }, range: [0.5, epochs + 0.5] },
    yaxis: { ...axis, ...yaxis },
  };
  Plotly.react(byId(id), traces, layout, { displayModeBar: false, responsive: true });
}
