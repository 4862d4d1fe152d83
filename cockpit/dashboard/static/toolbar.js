// The steps on display: the zoom that all charts share, and the slider of the histograms.

import { byId, setText } from "./dom.js";
import { whole } from "./numbers.js";
import { forward, inverse } from "./scales.js";

const NARROWEST = 4;

/** `now()` gives the present state and request, and `change` alters the request. */
export function toolbar(now, change) {
  const span = () => now().state?.sheet?.span ?? now().state?.head?.span;

  function stops() {
    const { state, request } = now();
    const all = (request.window && state?.zoomed?.stops) || state?.sheet?.stops || [];
    const inside = request.window
      ? all.filter((step) => step >= request.window[0] && step <= request.window[1])
      : all;
    return inside.length ? inside : all;
  }

  function stopIndex() {
    const { step } = now().request;
    return step === null
      ? stops().length - 1
      : Math.max(
          0,
          stops().findLastIndex((stop) => stop <= step),
        );
  }

  function zoom(window) {
    if (!window || !span()) return change({ window: null });
    const [least, most] = span();
    const length = Math.max(NARROWEST, Math.round(window[1] - window[0]));
    const first = Math.max(
      least,
      Math.min(Math.round((window[0] + window[1] - length) / 2), most - length),
    );
    return change({ window: length >= most - least ? null : [first, first + length] });
  }

  /** Scale and shift the window as it is seen, which on a logarithmic axis is not as it is counted. */
  function move(factor, shift) {
    const { request } = now();
    if (!span() || (shift && !request.window)) return;
    const axis = { scale: request.log_steps ? "symlog" : "linear", threshold: 1 };
    const [least, most] = span().map((step) => forward(axis, step));
    const [first, last] = (request.window ?? span()).map((step) => forward(axis, step));
    const half = Math.min((last - first) * factor, most - least) / 2;
    const isOnStep =
      factor < 1 &&
      request.step !== null &&
      forward(axis, request.step) >= first &&
      forward(axis, request.step) <= last;
    const centre = isOnStep
      ? forward(axis, request.step)
      : (first + last) / 2 + shift * (last - first);
    const kept = Math.max(least + half, Math.min(centre, most - half));
    zoom([inverse(axis, kept - half), inverse(axis, kept + half)]);
  }

  function zoomAround(step) {
    if (!span()) return;
    const reach = Math.max(10, (span()[1] - span()[0]) / 20);
    zoom([step - reach, step + reach]);
  }

  let unpicked = null;

  function pick(step) {
    unpicked = now().request.step;
    if (stops().length)
      change({ step: stops().reduce((a, b) => (Math.abs(b - step) < Math.abs(a - step) ? b : a)) });
  }

  /** A double click begins as a click, which is taken back. */
  function unzoom() {
    change({ step: unpicked });
    zoom(null);
  }

  /** The zoom and the slider within the steps that there are, or null if they are so already. */
  function existing() {
    const { state, request } = now();
    // Compared runs have a span of their own, which may be yet to come.
    if (request.view === "compare" && !state.sheet?.span) return null;
    const [least, most] = span() ?? [Infinity, -Infinity];
    let { window, step } = request;
    if (step !== null && (step < least || step > most)) step = null;
    if (window && (window[0] < least || window[1] > most)) {
      const [first, last] = [Math.max(window[0], least), Math.min(window[1], most)];
      window = last - first >= NARROWEST && last - first < most - least ? [first, last] : null;
    }
    return window === request.window && step === request.step ? null : { window, step };
  }

  const slide = (by) =>
    stops().length &&
    change({ step: stops()[Math.max(0, Math.min(stopIndex() + by, stops().length - 1))] });
  const buttons = {
    "zoom-in": () => move(0.5, 0),
    "zoom-out": () => move(2, 0),
    "pan-left": () => move(1, -0.4),
    "pan-right": () => move(1, 0.4),
    "zoom-reset": () => zoom(null),
    "log-steps": () => change({ log_steps: !now().request.log_steps }),
    latest: () => change({ step: null }),
  };
  Object.entries(buttons).forEach(([id, press]) => byId(id).addEventListener("click", press));
  byId("slider").addEventListener("input", (event) =>
    change({ step: stops()[event.target.value] }),
  );

  function render() {
    const { state, request } = now();
    byId("toolbar").hidden =
      !state?.sheet || !span() || ["summary", "examples"].includes(request.view);
    if (byId("toolbar").hidden) return;
    const [first, last] = request.window ?? span();
    setText(
      byId("window"),
      `Steps ${whole(first)} to ${whole(last)}${request.window ? "" : " · drag across a chart to zoom"}`,
    );
    // Not `disabled`, which would take the focus from the button that was just pressed.
    ["zoom-out", "zoom-reset", "pan-left", "pan-right"].forEach(
      (id) => (byId(id).ariaDisabled = !request.window),
    );
    byId("log-steps").ariaPressed = request.log_steps;
    byId("latest").ariaPressed = request.step === null;
    byId("scrubber").hidden = !(state.sheet.stops?.length > 1);
    if (byId("scrubber").hidden) return;
    const shown = whole(request.step ?? state.sheet.stops.at(-1) ?? 0);
    Object.assign(byId("slider"), {
      max: stops().length - 1,
      value: stopIndex(),
      ariaValueText: `step ${shown}`,
    });
    setText(byId("slider-step"), shown);
  }

  const keys = {
    "+": buttons["zoom-in"],
    "=": buttons["zoom-in"],
    "-": buttons["zoom-out"],
    0: buttons["zoom-reset"],
    a: buttons["pan-left"],
    d: buttons["pan-right"],
    x: buttons["log-steps"],
    l: buttons.latest,
    ",": () => slide(-1),
    ".": () => slide(1),
  };
  return { render, keys, zoom, zoomAround, unzoom, pick, existing };
}
