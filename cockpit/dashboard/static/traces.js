// Each kind of mark as Plotly traces. No text of a log goes into one.

import { received } from "./numbers.js";
import { LARGEST, canPlace, forward } from "./scales.js";
import { markColor, themed } from "./theme.js";

const PIXELS_PER_POINT = 1.2;
const DASHES = { solid: "solid", dashed: "6px,3px", dotted: "2px,3px" };
const SYMBOLS = {
  cross: "x-thin",
  up: "triangle-up",
  down: "triangle-down",
  right: "triangle-right",
};
const ALARM = "#c44e00";
const SILVER = "#b4bcc4";

export function translucent(hex, opacity) {
  return (
    markColor(hex) +
    Math.round(255 * opacity)
      .toString(16)
      .padStart(2, "0")
  );
}

function placed(axis, values) {
  return values.map((value) => (value === null ? null : forward(axis, received(value))));
}

function scatter(x, y, style) {
  return { type: "scatter", mode: "lines", hoverinfo: "skip", x, y, ...style };
}

function line(mark, x, y) {
  const style = {
    color: translucent(mark.color, mark.opacity),
    width: mark.width * PIXELS_PER_POINT,
    dash: DASHES[mark.dash],
  };
  return scatter(x, y, { line: style });
}

function points(mark, x, y, isRimmed = false) {
  const color = translucent(mark.color, mark.opacity);
  const isPointed = mark.symbol in SYMBOLS || mark.symbol === "diamond";
  const marker = {
    symbol: SYMBOLS[mark.symbol] ?? mark.symbol,
    size: mark.size * (isPointed ? 1.5 : 1.3),
    color,
  };
  if (mark.symbol === "cross") marker.line = { color, width: 1.6 };
  else if (mark.hollow)
    Object.assign(marker, { color: "rgba(0,0,0,0)", line: { color, width: 0.9 } });
  else marker.line = { color: themed("card"), width: isRimmed ? 1 : 0 };
  return scatter(x, y, { mode: "markers", marker });
}

function area(mark, x, y, outline) {
  const edge = {
    width: outline * PIXELS_PER_POINT,
    color: translucent(mark.color, Math.min(1, 0.1 + 0.75 * outline)),
    simplify: false,
  };
  return scatter([...x, x[0]], [...y, y[0]], {
    fill: "toself",
    fillcolor: translucent(mark.color, mark.opacity),
    line: edge,
  });
}

function staircase(edges, heights, floor) {
  return [
    edges.flatMap((edge) => [edge, edge]),
    [floor, ...heights.flatMap((height) => [height, height]), floor],
  ];
}

export function ramp() {
  return themed("ramp")
    .split(",")
    .map((color) => color.trim());
}

function heatmap(mark, chart) {
  const axis = chart.color;
  const [low, high] = axis.limits.map((limit) => forward(axis, limit));
  // The ramp runs from 0 to 1. Beyond it lie the colours for "≤ 0" and for "not finite".
  const shade = (value) => {
    if (Math.abs(value) > LARGEST) return 2;
    return canPlace(axis, value)
      ? Math.min(1, Math.max(0, (forward(axis, value) - low) / (high - low)))
      : -1;
  };
  const colors = ramp();
  const stops = colors.map((color, i) => [(1 + i / (colors.length - 1)) / 3, color]);
  return {
    type: "heatmap",
    hoverinfo: "skip",
    showscale: false,
    transpose: true,
    zmin: -1,
    zmax: 2,
    x: placed(chart.x, mark.x_edges),
    y: placed(chart.y, mark.y_edges),
    z: mark.values.map((column) =>
      column.map((value) => (value === null ? null : shade(received(value)))),
    ),
    colorscale: [[0, markColor(SILVER)], ...stops, [1, markColor(ALARM)]],
  };
}

/** The logarithms of a heat map's sums, on the axes y2 above it and x2 beside it. */
function marginals(mark, chart) {
  const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);
  const heights = (sums) =>
    sums.map((value) => Math.log1p(value) / (Math.log1p(Math.max(...sums)) || 1));
  const style = { color: SILVER, opacity: 0.8 };
  const above = staircase(placed(chart.x, mark.x_edges), heights(mark.values.map(sum)), 0);
  const rows = mark.values[0].map((_, row) => sum(mark.values.map((column) => column[row])));
  const beside = staircase(placed(chart.y, mark.y_edges), heights(rows), 0);
  return [
    { ...area(style, ...above, 0), yaxis: "y2" },
    { ...area(style, beside[1], beside[0], 0), xaxis: "x2" },
  ];
}

function tracesOfMark(mark, chart) {
  const [x, y] = [(values) => placed(chart.x, values), (values) => placed(chart.y, values)];
  switch (mark.kind) {
    case "line":
      return line(mark, x(mark.x), y(mark.y));
    case "points":
      return points(mark, x(mark.x), y(mark.y), chart.y.names.length > 0 && mark.size > 5);
    case "rule":
      return line({ ...mark, width: 0.9, dash: "dashed" }, x(chart.x.limits), y([mark.y, mark.y]));
    case "band":
      return area(
        mark,
        x([...mark.x, ...mark.x.toReversed()]),
        y([...mark.high, ...mark.low.toReversed()]),
        mark.outline,
      );
    case "bars": {
      const floor = Math.max(0, Math.min(...chart.y.limits));
      return area(mark, ...staircase(x(mark.edges), y(mark.heights), forward(chart.y, floor)), 0);
    }
    default:
      return [heatmap(mark, chart), ...(mark.marginals ? marginals(mark, chart) : [])];
  }
}

/** Flags and milestones sit on the frame, wherever the y axis now puts it. */
function onTheFrame(chart) {
  const [bottom, top] = placed(chart.y, chart.y.limits);
  const edge = (mark, steps, height) => ({
    ...points(
      mark,
      placed(chart.x, steps),
      steps.map(() => height),
    ),
    cliponaxis: false,
  });
  const flags = chart.flags.map((flag) =>
    edge(flag, flag.x, flag.symbol === "down" ? bottom : top),
  );
  const milestones = chart.milestones.flatMap((kind) => {
    const steps = kind.steps.filter(
      (step) => step >= chart.x.limits[0] && step <= chart.x.limits[1],
    );
    const symbols = edge(
      { ...kind, opacity: 1, size: kind.across ? 6 : 4.5 },
      steps,
      kind.across ? top : bottom,
    );
    if (!kind.across || steps.length > 8) return [symbols];
    const x = placed(chart.x, steps).flatMap((at) => [at, at, null]);
    return [
      line(
        { ...kind, opacity: 1, width: 1, dash: "dotted" },
        x,
        steps.flatMap(() => [bottom, top, null]),
      ),
      symbols,
    ];
  });
  return [...flags, ...milestones];
}

export function tracesOf(chart) {
  return [...chart.marks.flatMap((mark) => tracesOfMark(mark, chart)), ...onTheFrame(chart)].filter(
    (trace) => trace.x.length,
  );
}
