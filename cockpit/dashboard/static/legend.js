// Legends as HTML, which wraps, and in which a name stays text.

import { element } from "./dom.js";
import { number } from "./numbers.js";
import { markColor } from "./theme.js";
import { ramp } from "./traces.js";

const GLYPHS = {
  circle: "●",
  square: "■",
  diamond: "◆",
  cross: "×",
  up: "▲",
  down: "▼",
  right: "▶",
};

export function swatch(mark) {
  const style = { color: markColor(mark.color) };
  if (mark.symbol)
    return element("span.glyph", { style, "aria-hidden": "true" }, GLYPHS[mark.symbol]);
  if (mark.kind === "line" || mark.kind === "rule")
    return element("span.stroke", {
      style: { ...style, "border-top-style": mark.dash ?? "dashed" },
    });
  return element("span.patch", { style: { ...style, opacity: Math.max(mark.opacity, 0.45) } });
}

export function legendKey(mark) {
  return element(
    "span.key",
    {},
    swatch(mark),
    element("span.key-label", { title: mark.label }, mark.label),
  );
}

export function colorKey(axis) {
  const bar = element("span.ramp", {
    style: { background: `linear-gradient(to right, ${ramp()})` },
  });
  const [least, most] = axis.limits;
  const digits = Math.min(
    6,
    2 + Math.max(0, Math.round(Math.log10(Math.abs(most) / (most - least)))),
  );
  const [low, high] = axis.limits.map((limit) =>
    axis.ticks === "percent" ? `${number(100 * limit, digits)}%` : number(limit, digits),
  );
  return element(
    "span.key",
    {},
    element("span.key-title", {}, axis.label),
    low,
    bar,
    high,
    axis.scale !== "linear" && " (log)",
  );
}
