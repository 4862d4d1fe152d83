// The values under the pointer.

import { byId, element, fill } from "./dom.js";
import { swatch } from "./legend.js";
import { number, received, whole } from "./numbers.js";
import { forward } from "./scales.js";

const REACH = 24;
const MOST_ROWS = 20;
const ERRORS = ["standard error", "interval"];

export function hideTooltip() {
  byId("tooltip").hidden = true;
}

export function showValuesAt(chart, at, { clientX, clientY }) {
  const isOverlay = chart.timed && chart.marks.some((mark) => mark.curve);
  const rows = [
    ...(isOverlay ? curveRows(chart, at) : chart.marks.flatMap((mark) => rowsOf(mark, chart, at))),
    ...frameRows(chart, at),
  ];
  if (rows.length > MOST_ROWS)
    rows.splice(MOST_ROWS, Infinity, [null, `and ${rows.length - MOST_ROWS} more`, "", ""]);
  const tooltip = fill(
    byId("tooltip"),
    rows.map(([mark, label, value, place]) =>
      element(
        "div.reading",
        {},
        mark ? swatch(mark) : element("span"),
        element("span.name", {}, label),
        element("b", {}, value),
        element("span.muted", {}, place),
      ),
    ),
  );
  tooltip.hidden = !rows.length;
  const { width, height } = tooltip.getBoundingClientRect();
  tooltip.style.left = `${Math.max(4, clientX + width + 28 > innerWidth ? clientX - width - 14 : clientX + 14)}px`;
  tooltip.style.top = `${Math.max(4, Math.min(clientY + 14, innerHeight - height - 8))}px`;
}

function text(axis, value) {
  return axis.ticks === "percent" ? `${number(100 * received(value))}%` : number(received(value));
}

function place(chart, x) {
  return chart.timed ? `step ${whole(x)}` : `at ${number(x, 3)}`;
}

/** The index of the value of `xs` nearest to the pointer, or -1 if none is within `reach` pixels. */
function nearest(xs, chart, at, reach = REACH) {
  const [first, last] = chart.x.limits.map((limit) => forward(chart.x, limit));
  const distances = xs.map((x) =>
    x === null
      ? Infinity
      : (Math.abs(forward(chart.x, x) - forward(chart.x, at.x)) / (last - first)) * at.width,
  );
  const least = Math.min(...distances);
  return least <= reach ? distances.indexOf(least) : -1;
}

function bin(edges, value) {
  return value <= edges.at(-1)
    ? Math.min(
        edges.findLastIndex((edge) => edge <= value),
        edges.length - 2,
      )
    : -1;
}

function rowsOf(mark, chart, at) {
  if (mark.kind === "heatmap") return cellRows(mark, chart, at);
  if (mark.kind === "bars") {
    const i = bin(mark.edges, at.x);
    const count = mark.heights[i] > chart.y.limits[0] ? whole(mark.heights[i]) : "0";
    return i < 0
      ? []
      : [
          [
            mark,
            chart.y.label,
            count,
            `${number(mark.edges[i], 3)} to ${number(mark.edges[i + 1], 3)}`,
          ],
        ];
  }
  if (chart.y.names.length) {
    const row = Math.round(at.y);
    if (mark.kind === "band")
      return Math.round(mark.low[0]) === row
        ? [[mark, chart.y.names[row], mark.label || number(mark.x[1]), ""]]
        : [];
    const i = nearest(
      mark.x.map((x, j) => (mark.y[j] === row ? x : null)),
      chart,
      at,
      10,
    );
    return i < 0 ? [] : [[mark, mark.label || chart.y.names[row], "", place(chart, mark.x[i])]];
  }
  if (!chart.timed || mark.kind === "rule") return [];
  const i = nearest(mark.x, chart, at, mark.kind === "line" ? Infinity : REACH);
  if (i < 0) return [];
  if (mark.kind === "band")
    return [
      [
        mark,
        mark.label || "range",
        // A band that is cut off at the top of the axis has no end to tell.
        mark.high[i] >= chart.y.limits[1]
          ? `from ${text(chart.y, mark.low[i])}`
          : `${text(chart.y, mark.low[i])} to ${text(chart.y, mark.high[i])}`,
        `near ${place(chart, mark.x[i])}`,
      ],
    ];
  // Points belong to the line of their colour, unless several lines have it.
  const siblings = chart.marks.filter((other) => other !== mark && other.color === mark.color);
  const lines = chart.marks.filter((other) => other.kind === "line" && other.color === mark.color);
  const line = lines.length === 1 ? lines[0] : null;
  if (mark.kind === "points")
    return [
      [
        mark,
        [line?.label, mark.label].filter(Boolean).join(", ") || "value",
        (mark.hollow ? "≈ " : "") + text(chart.y, mark.y[i]),
        place(chart, mark.x[i]),
      ],
    ];
  // A line is its own dots while they are few, and else the average of a pale cloud or band.
  const isDot = (other) => other.kind === "points" && other.opacity === 1 && other.x.length;
  if (line && siblings.some(isDot)) return [];
  const isAverage = line && siblings.some((other) => other.opacity < 1 && !ERRORS.includes(other.label));
  const label = isAverage ? `${mark.label} average`.trim() : mark.label || "value";
  return [[mark, label, text(chart.y, mark.y[i]), place(chart, mark.x[i])]];
}

/** A row for each of several runs, the highest first, with the range of its band. */
function curveRows(chart, at) {
  const readings = chart.marks.flatMap((mark) => {
    const isLine = mark.kind === "line";
    const i = mark.curve && mark.y ? nearest(mark.x, chart, at, isLine ? Infinity : REACH) : -1;
    if (i < 0) return [];
    const band =
      isLine && chart.marks.find((other) => other.kind === "band" && other.curve === mark.curve);
    const j = band ? nearest(band.x, chart, { ...at, x: mark.x[i] }) : -1;
    // A band that is cut off by the axis has no ends to tell.
    const [bottom, top] = chart.y.limits;
    const hasRange = j >= 0 && bottom < band.low[j] && band.low[j] < band.high[j] && band.high[j] < top;
    const range = hasRange && `${text(chart.y, band.low[j])} to ${text(chart.y, band.high[j])}`;
    // An outlined band holds the single values of a moving average.
    const label = [mark.curve, mark.label, band?.outline > 0 && "average"].filter(Boolean).join(", ");
    const where = [place(chart, mark.x[i]), range].filter(Boolean).join(" · ");
    return [[received(mark.y[i]), [mark, label, text(chart.y, mark.y[i]), where]]];
  });
  return readings.sort(([a], [b]) => b - a).map(([, row]) => row);
}

function cellRows(mark, chart, at) {
  const [i, j] = [bin(mark.x_edges, at.x), bin(mark.y_edges, at.y)];
  const value = mark.values[i]?.[j] ?? null;
  if (value === null) return [];
  const span = (edges, k) => `${number(edges[k], 3)} to ${number(edges[k + 1], 3)}`;
  if (!chart.timed)
    return [
      [null, chart.color.label, whole(value), `${span(mark.x_edges, i)}, ${span(mark.y_edges, j)}`],
    ];
  const shown = Number.isFinite(received(value)) ? text(chart.color, value) : "not finite";
  return [
    [
      null,
      chart.y.names[j],
      shown,
      `near step ${whole((mark.x_edges[i] + mark.x_edges[i + 1]) / 2)}`,
    ],
  ];
}

function frameRows(chart, at) {
  return [...chart.flags, ...chart.milestones].flatMap((mark) => {
    const xs = mark.steps ?? mark.x;
    const i = nearest(xs, chart, at, 8);
    return i < 0 ? [] : [[mark, mark.label, "", place(chart, xs[i])]];
  });
}
