// The findings, cause first. The open one shows its fix, its numbers, and its instruments.

import { arrange, element } from "./dom.js";
import { counted, whole } from "./numbers.js";

const TITLES = new Map([
  ["zero_grad_missing", "zero_grad missing"],
  ["non_finite", "NaN or Inf"],
  ["bad_init", "Bad initialisation"],
]);
// Null opens the first finding, and "" none.
let chosen = null;

function identity(finding) {
  return JSON.stringify([finding.code, finding.where]);
}

export function openFinding(findings) {
  return chosen === ""
    ? null
    : (findings.find((finding) => identity(finding) === chosen) ?? findings[0]);
}

/** Open a finding, and take the reader there. */
export function showFinding(finding, actions) {
  chosen = identity(finding);
  actions.render();
  const head = document.querySelector('.finding-head[aria-expanded="true"]');
  head?.focus();
  head?.scrollIntoView();
}

export function titleOf(code) {
  const words = code.replace(/^lr_/, "learning_rate_").replaceAll("_", " ");
  return TITLES.get(code) ?? words.charAt(0).toUpperCase() + words.slice(1);
}

/** Backticks mark code. It stays text either way. */
export function prose(text) {
  const parts = text.split("`");
  return parts.length % 2
    ? parts.map((part, i) => (i % 2 ? element("code", {}, part) : part))
    : text;
}

function headline(finding, isOpen, actions) {
  const toggle = () => {
    chosen = isOpen ? "" : identity(finding);
    actions.render();
  };
  return element(
    "h3",
    {},
    element(
      "button.finding-head",
      { "aria-expanded": String(isOpen), "data-focus": "head", onclick: toggle },
      element("span.badge", {}, finding.severity),
      element("span.finding-title", {}, titleOf(finding.code)),
      finding.where && element("code.where", { title: finding.where }, finding.where),
      finding.step !== null && element("span.muted", {}, `step ${whole(finding.step)}`),
      element("span.teaser", {}, !isOpen && finding.message.replaceAll("`", "")),
      element("span.chevron", { "aria-hidden": "true" }, "›"),
    ),
  );
}

function account(finding, actions) {
  const { message, fix, evidence, symptoms, step } = finding;
  return element(
    "div.account",
    {},
    element("p", {}, prose(message)),
    fix && element("p.fix", {}, element("b", {}, "Fix "), prose(fix)),
    evidence.length > 0 &&
      element(
        "dl.evidence",
        {},
        evidence.map(([name, value, when]) =>
          element(
            name.length + value.length + when.length > 28 ? "div.long" : "div",
            {},
            element("dt", {}, name, when && element("span.when", {}, ` · ${when}`)),
            element("dd", {}, value),
          ),
        ),
      ),
    element(
      "p.trail",
      {},
      symptoms.length > 0 && element("span.muted", {}, "Explains"),
      symptoms.map(([code, text, when]) =>
        element("span.symptom", { title: text }, titleOf(code), when && ` at ${when}`),
      ),
    ),
    step !== null &&
      element(
        "button",
        { "data-focus": "zoom", onclick: () => actions.zoomAround(step) },
        `Zoom to step ${whole(step)}`,
      ),
  );
}

function allClear({ is_observed }) {
  const text = is_observed
    ? "None of Cockpit's checks has found a fault in this run."
    : "This log holds no observations of the training step, so only its curves could be checked.";
  return element(
    `div.card.all-clear.${is_observed ? "good" : "info"}`,
    {},
    element("span.pill", {}, "No findings"),
    element("span.muted", {}, text),
  );
}

export function findingsNode(deck, state, request) {
  const { findings, more_findings, remark } = state.head;
  const open = openFinding(findings);
  const items = findings.map((finding, index) => {
    const item = deck.keep(`finding ${index}`, () => element("article"));
    item.className = `card finding ${finding.severity}`;
    const parts = [
      deck.built(`finding head ${index}`, [finding, finding === open], () =>
        headline(finding, finding === open, deck.actions),
      ),
    ];
    if (finding === open) {
      const body = deck.keep("finding body", () => element("div.finding-body"));
      const cards = finding.instruments.map((name) =>
        deck.card("evidence", name, state, request, finding.step),
      );
      arrange(body, [
        deck.built("finding account", finding, () => account(finding, deck.actions)),
        ...cards,
      ]);
      parts.push(body);
    }
    arrange(item, parts);
    return item;
  });
  if (!findings.length && !remark && state.head.span)
    items.push(deck.built("all clear", { is_observed: state.head.is_observed }, allClear));
  const note = [remark, more_findings && `And ${counted(more_findings, "more finding")}.`]
    .filter(Boolean)
    .join(" ");
  if (note)
    items.push(deck.built("findings note", note, () => element("p.notice.warning", {}, note)));
  const node = deck.keep("findings", () =>
    element("section.findings", { "aria-label": "Findings" }),
  );
  arrange(node, items);
  return node;
}
