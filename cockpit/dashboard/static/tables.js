// The parts of the views that are text: figures, and the tables of layers and events.

import { element } from "./dom.js";
import { listing } from "./listing.js";
import { whole } from "./numbers.js";

const MOST_EVENT_ROWS = 200;

export function factsNode(facts) {
  return element(
    "dl.card.facts",
    {},
    facts.map(([label, value, remark]) =>
      element(
        "div",
        {},
        element("dt", {}, label),
        element("dd", {}, element("b", {}, value), element("span.muted", {}, remark)),
      ),
    ),
  );
}

export function layersNode(deck, { rows, until }) {
  const [gradient, weight] = until.map((step) =>
    step === null ? "" : ` (to step ${whole(step)})`,
  );
  const verdict = ({ name, first, last, count }) =>
    element(
      `span.verdict.${name === "exploding" ? "error" : "warning"}`,
      {},
      element("span.badge", {}, name),
      count === 1
        ? `at step ${whole(first)}`
        : `${whole(count)} times, steps ${whole(first)} to ${whole(last)}`,
    );
  const columns = [
    "Layer",
    "First ‖g‖",
    `Latest ‖g‖${gradient}`,
    "First ‖θ‖",
    `Latest ‖θ‖${weight}`,
    "Gradient",
  ];
  return listing(deck, "layers", { title: "Layers", numeric: 4, columns, rows }, (row) => [
    element("code", {}, row.layer),
    ...row.norms,
    row.marks.map(verdict),
  ]);
}

export function eventsNode(deck, { events, lane, window }, choose) {
  const isShown = (row) =>
    (lane === null || row.lane === lane) &&
    (!window || (row.step >= window[0] && row.step <= window[1]));
  const rows = Object.entries(events.rows)
    .filter(([, row]) => isShown(row))
    .sort(([i, a], [j, b]) => b.step - a.step || j - i)
    .map(([, row]) => row);
  const total = events.counts.reduce(
    (sum, [name, count]) => sum + (lane === null || name === lane ? count : 0),
    0,
  );
  const chip = (name, count) =>
    element(
      "button.small",
      {
        "aria-pressed": String(name === lane),
        "data-focus": name,
        onclick: () => choose(name === lane ? null : name),
      },
      `${name} · ${whole(count)}`,
    );
  // Kinds are cut off one by one, so the rows before the latest cut would have gaps.
  const cuts = events.counts
    .filter(([name]) => lane === null || name === lane)
    .map(([name, count]) => {
      const sent = Object.values(events.rows).filter((row) => row.lane === name);
      return sent.length < count ? Math.min(...sent.map((row) => row.step)) : -Infinity;
    });
  const shown = rows.filter((row) => row.step >= Math.max(...cuts)).slice(0, MOST_EVENT_ROWS);
  const details = (row) =>
    row.details.map(([name, value]) =>
      element("span.detail", {}, element("span.muted", {}, name), " ", value),
    );
  const chips = deck.built("kinds of event", [events.counts, lane], () =>
    element(
      "div.chips",
      { role: "group", "aria-label": "Kind of event" },
      events.counts.map(([name, count]) => chip(name, count)),
    ),
  );
  const data = {
    title: "Events, latest first",
    columns: ["Kind", "Step", "Epoch", "Details"],
    numeric: 2,
    left_out: total - shown.length,
    rows: shown,
    isFixed: true,
  };
  const cellsOf = (row) => [row.lane, whole(row.step), row.epoch, details(row)];
  return listing(deck, "events", data, cellsOf, [chips]);
}
