// What each view is made of.

import { adviceNode } from "./advice.js";
import { checksNode } from "./checks.js";
import { comparisonNodes } from "./compare.js";
import { element } from "./dom.js";
import { findingsNode, openFinding } from "./findings.js";
import { listing } from "./listing.js";
import { spikesNode } from "./spikes.js";
import { suspectsHeadline, suspectsNode } from "./suspects.js";
import { eventsNode, factsNode, layersNode } from "./tables.js";

export const VIEWS = {
  overview: "Overview",
  primary: "Instruments",
  secondary: "Details",
  layers: "Layers",
  events: "Events",
  summary: "Summary",
  examples: "Examples",
  compare: "Compare",
};

let lane = null;

function events(deck, state, request) {
  const zoomed = request.window && state.zoomed?.events;
  const data = { events: zoomed || state.sheet.events, window: request.window };
  if (!data.events.counts.some(([name]) => name === lane)) lane = null;
  const choose = (name) => {
    lane = name;
    deck.actions.render();
  };
  return data.events.counts.length > 0 && eventsNode(deck, { ...data, lane }, choose);
}

function glanceRows({ sheet, head }) {
  const [glance, ...others] = sheet.rows;
  const shown = openFinding(head.findings)?.instruments ?? [];
  const names = glance.panels
    .filter((name) => sheet.panels[name].charts.length && !shown.includes(name))
    .slice(0, 6);
  const length = names.length === 4 ? 2 : 3;
  const rows = [names.slice(0, length), names.slice(length)].filter((panels) => panels.length);
  return [
    ...rows.map((panels) => ({ panels, widths: panels.map(() => 1), headings: [] })),
    ...others,
  ];
}

export function viewNodes(deck, state, request) {
  const { view, sheet, head } = state;
  const theme = document.documentElement.dataset.theme;
  const hasFacts = ["overview", "summary"].includes(view) && head?.facts.length > 0;
  return [
    view === "overview" && findingsNode(deck, state, request),
    sheet.advice?.length > 0 && deck.built("advice", sheet.advice, adviceNode),
    sheet.checks && head.span && checksNode(deck, sheet.checks),
    hasFacts && deck.built("facts", head.facts, factsNode),
    view === "compare" && comparisonNodes(deck, state, request, theme),
    sheet.suspects && suspectsHeadline(deck, sheet.suspects),
    deck.rows(view === "overview" ? glanceRows(state) : sheet.rows, state, request),
    sheet.suspects?.rows.length > 0 && suspectsNode(deck, sheet.suspects),
    sheet.layers?.rows.length > 0 && layersNode(deck, sheet.layers),
    sheet.events && spikesNode(deck, head.spikes, request.window),
    sheet.events && events(deck, state, request),
    (sheet.tables ?? []).map((data) => listing(deck, data.title, data)),
    sheet.footnotes.length > 0 &&
      deck.built("footnotes", sheet.footnotes, (notes) =>
        element(
          "footer.footnotes",
          {},
          notes.map((note) => element("p", {}, note)),
        ),
      ),
  ]
    .flat()
    .filter(Boolean);
}
