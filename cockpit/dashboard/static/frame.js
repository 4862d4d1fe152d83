// The frame of a chart: its margins, axes and ticks, as a Plotly layout.

import { plotlyText } from "./dom.js";
import { forward, ticks } from "./scales.js";
import { themed } from "./theme.js";

const FONT_SIZE = 11;
const LABEL_HEIGHT = 12;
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

/** The names of as many rows as fit. On a map, marked rows come first, and "+2" are the next two. */
function rowLabels({ y, marks }, height, room) {
  const isMap = marks.some((mark) => mark.kind === "heatmap");
  const points = marks.filter((mark) => isMap && mark.kind === "points");
  const rowsPerLabel = (LABEL_HEIGHT * y.names.length) / height;
  const marked = new Map();
  let last = -Infinity;
  for (const row of [...new Set(points.flatMap((mark) => mark.y))].sort((a, b) => a - b)) {
    if (row - last >= rowsPerLabel) last = row;
    marked.set(last, (marked.get(last) ?? -1) + 1);
  }
  const isClear = ([row]) => [...marked.keys()].every((at) => Math.abs(at - row) >= rowsPerLabel);
  return [
    ...ticks(y, height, () => LABEL_HEIGHT).filter(isClear),
    ...[...marked].map(([row, more]) => [row, y.names[row] + (more ? ` +${more}` : "")]),
  ]
    .sort(([a], [b]) => a - b)
    .map(([row, text]) => [row, shortened(text, room)]);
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
  const height = (shorter - margin.t - margin.b) * share;
  const up = chart.y.names.length
    ? rowLabels(chart, height, room)
    : ticks(chart.y, height, () => 22);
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
