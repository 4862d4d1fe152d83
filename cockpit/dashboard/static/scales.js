// Axes as instruments/axis.py defines them. Plotly has no symmetric logarithm, so it only ever
// gets positions, and ticks that are made here.

import { number, powerOfTen, whole } from "./numbers.js";

export const LARGEST = 1e100;
const STRIDES = [1, 2, 3, 4, 5, 10, 20, 25, 50, 100, 200];

export function forward(axis, value) {
  if (axis.scale === "log") return Math.log10(Math.max(value, 1e-300));
  if (axis.scale === "symlog")
    return (Math.sign(value) * Math.log1p(Math.abs(value) / axis.threshold)) / Math.LN10;
  return value;
}

export function inverse(axis, position) {
  if (axis.scale === "log") return 10 ** position;
  if (axis.scale === "symlog")
    return Math.sign(position) * axis.threshold * Math.expm1(Math.abs(position) * Math.LN10);
  return position;
}

export function canPlace(axis, value) {
  return value >= (axis.scale === "log" ? 1e-110 : -LARGEST) && value <= LARGEST;
}

/** `axis` around `values`. A logarithm turns symmetric where it would lose some of them. */
export function fitted(axis, values, isLog) {
  const sizes = values
    .map(Math.abs)
    .filter((size) => size > 1 / LARGEST)
    .sort((a, b) => a - b);
  if (!values.length) return axis;
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const fit = {
    ...axis,
    scale: !isLog || !sizes.length ? "linear" : least > 1 / LARGEST ? "log" : "symlog",
  };
  if (fit.scale === "symlog")
    fit.threshold = 10 ** Math.floor(Math.log10(sizes[Math.floor(sizes.length / 10)]));
  const [low, high] = [forward(fit, least), forward(fit, most)];
  const size = fit.scale === "log" ? 1 : Math.max(Math.abs(low), Math.abs(high)) || 10;
  const room = high - low < 1e-6 * size ? 0.1 * size : 0.07 * (high - low);
  return { ...fit, limits: [inverse(fit, low - room), inverse(fit, high + room)] };
}

/** The densest round ticks that keep `gap(text)` pixels apart, as [position, text] pairs. */
export function ticks(axis, pixels, gap) {
  if (axis.ticks === "none") return [];
  const [low, high] = [Math.min(...axis.limits), Math.max(...axis.limits)];
  const unit = pixels / (forward(axis, high) - forward(axis, low));
  let lone = [];
  for (const choice of candidates(axis, low, high)) {
    const placed = choice
      .filter(([at]) => at >= low && at <= high)
      .map(([at, text]) => [forward(axis, at), text]);
    const isClear = placed.every(
      ([at, text], i) =>
        !i || (at - placed[i - 1][0]) * unit >= (gap(text) + gap(placed[i - 1][1])) / 2,
    );
    if (isClear && placed.length > 1) return placed;
    if (!isClear) lone = [placed[0], placed.at(-1)];
    else if (!lone.length) lone = placed;
  }
  return lone;
}

function* candidates(axis, low, high) {
  if (axis.names.length) {
    // Weights and biases alternate, and an even stride would name only one kind.
    for (let stride = 1; stride <= axis.names.length; stride += 2) {
      yield axis.names.map((name, row) => [row, name]).filter(([row]) => row % stride === 0);
    }
    return;
  }
  const largest = Math.max(-low, high);
  const isPlain = largest < 1e5 && (axis.scale === "log" ? low > 1e-4 : axis.threshold >= 1e-3);
  const decade = (d) => [
    10 ** d,
    isPlain || d === 0 || d === 1 ? plainTick(axis, 10 ** d) : powerOfTen(d),
  ];
  if (axis.scale === "log" && high > 5 * low) {
    const decades = range(Math.floor(Math.log10(low)), Math.log10(high));
    for (const factors of high < 300 * low
      ? [
          [1, 2, 5],
          [1, 3],
        ]
      : []) {
      yield decades.flatMap((d) => factors.map((f) => [f * 10 ** d, plainTick(axis, f * 10 ** d)]));
    }
    for (const stride of STRIDES) yield decades.filter((d) => d % stride === 0).map(decade);
  }
  if (axis.scale === "symlog" && forward(axis, high) - forward(axis, low) > 1) {
    const nearest = Math.round(Math.log10(axis.threshold));
    for (const [stride, first] of STRIDES.flatMap((s) => [
      [s, nearest],
      [s, nearest + s],
    ])) {
      const above = range(first, Math.log10(largest), stride).map(decade);
      yield [...above.map(([at, text]) => [-at, `−${text}`]).reverse(), [0, "0"], ...above];
    }
  }
  const smallest = Math.floor(Math.log10((high - low) / 10));
  for (const step of range(smallest, smallest + 2).flatMap((e) =>
    [1, 2, 5].map((f) => f * 10 ** e),
  )) {
    if (step < (high - low) / 10 || (axis.ticks === "integer" && step < 1) || largest / step > 1e15)
      continue;
    const values = range(Math.ceil(low / step), high / step).map((n) => n * step);
    yield values.map((value) => [value, linearTick(axis, value, step, largest)]);
  }
}

function plainTick(axis, value) {
  return axis.ticks === "percent" ? `${number(100 * value, 3)}%` : number(value, 3);
}

function linearTick(axis, value, step, largest) {
  const decimals = (size) => Math.max(0, -Math.floor(Math.log10(size) + 1e-9));
  if (axis.ticks === "percent" && step > 1e-9)
    return `${(100 * value).toFixed(decimals(100 * step))}%`.replace("-", "−");
  if (!value) return "0";
  if (axis.ticks === "integer" && largest < 1e9) {
    if (largest < 1e4 || step < 1e3) return whole(value);
    return step >= 1e5 && largest >= 1e6 ? `${value / 1e6}M` : `${whole(value / 1e3)}k`;
  }
  if (largest < 1e-3 || largest >= 1e6)
    return number(value, 1 + Math.ceil(Math.log10(largest / step + 1)));
  return step >= 1 ? whole(value) : value.toFixed(decimals(step)).replace("-", "−");
}

function range(first, last, stride = 1) {
  return Array.from(
    { length: Math.max(0, Math.floor((last - first) / stride) + 1) },
    (_, i) => first + i * stride,
  );
}
