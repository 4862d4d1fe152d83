// The frame of a chart: its margins, axes and ticks, as a Plotly layout.

import { plotlyText } from "./dom.js";
import { forward, ticks } from "./scales.js";
import { themed } from "./theme.js";

const FONT_SIZE = 11;
const MARGINAL = 0.12;
const ruler = document.createElement("canvas").getContext("2d");

function width(text) {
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
    type: "linear",
    fixedrange: true,
    layer: "below traces",
    zeroline: false,
    showline: true,
    showgrid: hasGrid,
    range: axis.limits.map((limit) => forward(axis, limit)),
    tickmode: "array",
    tickangle: 0,
    ticks: "outside",
    ticklen: 3,
    ticklabeloverflow: "allow",
    tickvals: labels.map(([at]) => at),
    ticktext: labels.map(([, text]) => plotlyText(text)),
    linecolor: themed("border"),
    tickcolor: themed("border"),
    gridcolor: themed("grid"),
  };
}

/** The layout, and the `box` of the plotting area, in a place of the given size. */
export function frameOf(chart, { clientWidth, clientHeight }) {
  ruler.font = `${FONT_SIZE}px ${themed("font")}`;
  const map = chart.marks.find((mark) => mark.kind === "heatmap");
  const share = map?.marginals ? 1 - MARGINAL : 1;
  const margin = { t: 8, r: 14, b: chart.timed ? 22 : 37, pad: 0 };
  const shorter = chart.square ? Math.min(clientHeight, clientWidth) : clientHeight;
  const room = Math.min(0.3 * clientWidth, 220);
  const up = ticks(chart.y, (shorter - margin.t - margin.b) * share, () =>
    chart.y.names.length ? 12 : 22,
  ).map(([at, text]) => [at, chart.y.names.length ? shortened(text, room) : text]);
  margin.l =
    Math.ceil(Math.max(4, ...up.map(([, text]) => width(text)))) + 8 + (chart.y.label ? 17 : 0);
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
    width: clientWidth,
    height: clientHeight,
    margin,
    showlegend: false,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: themed("font"), size: FONT_SIZE, color: themed("muted") },
    xaxis: {
      ...axisLayout(
        chart.x,
        ticks(chart.x, across * share, (text) => width(text) + 18),
        !isBare && isSideways && !chart.timed,
      ),
      domain: [0, share],
    },
    yaxis: {
      ...axisLayout(chart.y, up, !isBare && (!isSideways || chart.timed)),
      domain: [0, share],
    },
  };
  if (share < 1) {
    layout.xaxis2 = { visible: false, range: [-0.1, 1], domain: [share, 1], anchor: "y" };
    layout.yaxis2 = { visible: false, range: [-0.1, 1], domain: [share, 1], anchor: "x" };
  }
  const box = {
    left: margin.l,
    top: margin.t + high * (1 - share),
    width: across * share,
    height: high * share,
  };
  return { layout, box };
}
