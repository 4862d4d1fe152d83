// The four inspections. Each card holds its own button until it has been looked at.

import { byId, element, fill } from "../static/dom.js";
import { codeView } from "./script.js";
import { number, percent } from "./words.js";

const CARDS = {
  gradients: {
    title: "Gradients",
    action: "inspect_gradients",
    label: "Inspect gradients",
    hint: "mean norm by layer, on a log scale",
    teaser: "How large is each layer's gradient, and what did the learning rate do?",
    read: (seen) => seen.gradient_stats.length > 0 && [seen.gradient_stats, seen.learning_rate_history],
    view: gradientView,
  },
  data: {
    title: "Data",
    action: "inspect_data_batch",
    label: "Inspect data batch",
    hint: "examples with their labels",
    teaser: "What does the model train on, and what is it judged on?",
    read: (seen) => seen.data_batch_stats && [seen.data_batch_stats],
    view: dataView,
  },
  modes: {
    title: "Model modes",
    action: "inspect_model_modes",
    label: "Inspect model modes",
    hint: "during the last training pass",
    teaser: "Which mode was each layer in while it trained?",
    read: (seen) => seen.model_mode_info && [seen.model_mode_info],
    view: modeView,
  },
  code: {
    title: "Code",
    action: "inspect_code",
    label: "Inspect code",
    hint: "choose a line to edit it",
    teaser: "The settings, the model and the training loop.",
    read: (seen) => seen.code_snippet && [seen.code_snippet],
    view: codeView,
  },
};
const shown = {};

export function showEvidence(observation, act) {
  const isOver = observation.summary !== null;
  for (const [id, card] of Object.entries(CARDS)) {
    const content = card.read(observation);
    // A card that is drawn again would lose the focus, and a half-typed line.
    const key = JSON.stringify([observation.run_id, content, isOver]);
    if (shown[id] === key) continue;
    shown[id] = key;
    const node = byId(id);
    const hadFocus = node.contains(document.activeElement);
    const hint = content && !(isOver && id === "code") && element("span.muted", {}, card.hint);
    const header = element("header", {}, element("h2", {}, card.title), hint);
    fill(node, header, content ? card.view(...content, isOver ? null : act) : closed(card, isOver, act));
    node.classList.toggle("open", Boolean(content));
    if (hadFocus) node.focus({ preventScroll: true });
  }
}

function closed({ action, label, teaser }, isOver, act) {
  const button = element("button", { type: "button", onclick: () => act({ action_type: action }) }, label);
  return element("div.closed", {}, element("p.muted", {}, isOver ? "Not inspected." : teaser), !isOver && button);
}

function gradientView(layers, rates) {
  const logs = layers.filter((layer) => layer.mean_norm > 0).map((layer) => Math.log10(layer.mean_norm));
  const low = Math.min(-3, ...logs) - 1;
  const high = Math.max(1, ...logs);
  const rows = layers.map(({ layer_name, mean_norm, is_missing, is_exploding, is_vanishing }) => {
    const [tone, state] = is_missing ? ["error", "missing"] : is_exploding ? ["error", "exploding"] : is_vanishing ? ["warning", "vanishing"] : ["info", null];
    const share = mean_norm === null ? 1 : mean_norm > 0 ? (Math.log10(mean_norm) - low) / (high - low) : 0;
    return element(
      `li.${tone}`,
      {},
      element("code", {}, layer_name),
      element("span.track", {}, element("span.bar", { style: { width: percent(share) } })),
      element("span.amount", {}, number(mean_norm)),
      element("span", {}, state ? element("span.badge", {}, state) : element("span.muted", {}, "normal")),
    );
  });
  const epochs = [...new Set([1, 2, 5, rates.length])].filter((epoch) => epoch <= rates.length);
  return [
    element("ul.layers", {}, rows),
    facts(epochs.map((epoch) => [epoch === 1 ? "Rate in epoch 1" : `in epoch ${epoch}`, number(rates[epoch - 1])])),
  ];
}

function dataView(stats) {
  const strip = (title, size, examples) => [
    element("p.muted", {}, `${title}, ${size} examples`),
    element("div.digits", {}, examples.map(digit)),
  ];
  const overlap = stats.class_overlap_score;
  return [
    element("div.examples", {}, strip("Training", stats.train_size, stats.train_examples), strip("Validation", stats.val_size, stats.val_examples)),
    facts([
      ["Validation also trained on", percent(overlap), overlap > 0 ? "error" : "plain"],
      ["Pixel mean", stats.feature_mean.toFixed(2)],
      ["Pixel std", stats.feature_std.toFixed(2)],
    ]),
  ];
}

function digit({ pixels, label }) {
  const canvas = element("canvas", { width: 8, height: 8, role: "img", "aria-label": `A digit labelled ${label}` });
  const image = new ImageData(8, 8);
  [...pixels].forEach((ink, index) => (image.data[4 * index + 3] = 17 * parseInt(ink, 16)));
  canvas.getContext("2d").putImageData(image, 0, 0);
  return element("figure", {}, canvas, element("figcaption", {}, String(label)));
}

function modeView(modes) {
  const chip = ([name, mode]) =>
    element("li", {}, element("code", {}, name), element(`span.badge.${mode === "eval" ? "warning" : "good"}`, {}, mode));
  return element("ul.chips", {}, Object.entries(modes).map(chip));
}

function facts(rows) {
  const fact = ([name, value, tone = "plain"]) => element(`div.${tone}`, {}, element("dt", {}, name), element("dd", {}, value));
  return element("dl.facts", {}, rows.map(fact));
}
