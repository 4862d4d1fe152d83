// Spikes: their marks under the pointer, the evidence on one, and the table of all.

import { byId, element, fill } from "./dom.js";
import { prose } from "./findings.js";
import { swatch } from "./legend.js";
import { listing } from "./listing.js";
import { counted, whole } from "./numbers.js";
import { forward } from "./scales.js";

const REACH = 12;
const CAUSES = {
  data: "Caused by the data",
  optimizer: "Caused by the optimizer",
  unknown: "Cause unknown",
};

/** The step of the spike whose mark is nearest to the pointer, or null if none is within reach. */
export function spikeAt(chart, at) {
  const away = (axis, value, pointer, pixels) => {
    const [first, last] = axis.limits.map((limit) => forward(axis, limit));
    return ((forward(axis, value) - forward(axis, pointer)) / (last - first)) * pixels;
  };
  let nearest = { step: null, distance: REACH };
  for (const mark of chart.marks) {
    // On the timeline, a lane has the name.
    const label = mark.kind === "points" && (mark.label || chart.y.names[mark.y[0]]);
    if (!label || !label.startsWith("spike: ")) continue;
    mark.x.forEach((step, i) => {
      const distance = Math.hypot(
        away(chart.x, step, at.x, at.width),
        away(chart.y, mark.y[i], at.y, at.height),
      );
      if (step !== null && distance < nearest.distance) nearest = { step, distance };
    });
  }
  return nearest.step;
}

function examplesTable({ columns, examples, more_examples }) {
  const cell = (tag) => (text, i) => element(columns[i] === "Example" ? tag : `${tag}.number`, {}, text);
  return [
    element("h3", {}, "Examples, the worst first"),
    element(
      "div.scroller",
      { tabindex: 0, role: "group", "aria-label": "Examples" },
      element(
        "table",
        {},
        element("thead", {}, element("tr", {}, columns.map(cell("th")))),
        element("tbody", {}, examples.map((row) => element("tr", {}, row.map(cell("td"))))),
      ),
    ),
    more_examples > 0 && element("p.caption", {}, `The log names ${counted(more_examples, "more row")}.`),
  ];
}

function evidence(spike) {
  const { cause, mark, why, numbers, layers, examples } = spike;
  return element(
    "div.account",
    {},
    element("p.cause", {}, swatch(mark), CAUSES[cause]),
    why && element("p", {}, prose(why)),
    element(
      "dl.evidence",
      {},
      numbers.map(([name, value]) =>
        element("div", {}, element("dt", {}, name), element("dd", {}, value)),
      ),
    ),
    layers.length > 0 && [
      element("h3", {}, "Layers, the worst first"),
      element("p.trail", {}, layers.map((layer) => element("code", {}, layer))),
    ],
    examples.length > 0 && examplesTable(spike),
  );
}

/** Open the evidence on the spike at `step`. */
export function showSpike(spikes, step, actions) {
  const dialog = byId("spike");
  const here = spikes.filter((spike) => spike.step === step);
  const button = (text, onclick) => element("button", { onclick, disabled: !onclick }, text);
  const leadTo = (spike, text) =>
    button(text, spike && (() => showSpike(spikes, spike.step, actions)));
  const focused = dialog.open && document.activeElement.textContent;
  const buttons = [
    leadTo(spikes.findLast((spike) => spike.step < step), "‹ Earlier"),
    leadTo(spikes.find((spike) => spike.step > step), "Later ›"),
    element("span.spacer"),
    button("Zoom to it", () => {
      dialog.close();
      actions.zoomAround(step);
    }),
    button("Close", () => dialog.close()),
  ];
  fill(
    dialog,
    element("h2", { id: "spike-title" }, `Spike at step ${whole(step)}`),
    here.map(evidence),
    !here.length &&
      element("p", {}, `The page has the evidence on the ${whole(spikes.length)} highest spikes. The log has all.`),
    element("footer", {}, buttons),
  );
  if (!dialog.open) dialog.showModal();
  (buttons.find((node) => node.textContent === focused && !node.disabled) ?? buttons.at(-1)).focus();
}

export function spikesNode(deck, spikes, window) {
  const rows = spikes.filter(({ step }) => !window || (step >= window[0] && step <= window[1]));
  const columns = ["Spike", "Loss", "Usual loss", "‖g‖", "Usual ‖g‖", "Cause", "Evidence"];
  const names = ["loss", "usual loss", "gradient norm", "usual gradient norm"];
  const numberOf = (spike, name) => spike.numbers.find(([key]) => key === name)?.[1] ?? "";
  return (
    rows.length > 0 &&
    listing(deck, "spikes", { title: "Spikes", numeric: names.length, columns, rows }, (spike) => [
      element(
        "button.small",
        { "data-focus": `${spike.step}`, onclick: () => deck.actions.showSpike(spike.step) },
        `Step ${whole(spike.step)}`,
      ),
      ...names.map((name) => numberOf(spike, name)),
      element("span.key", {}, swatch(spike.mark), spike.cause),
      prose(spike.why),
    ])
  );
}
