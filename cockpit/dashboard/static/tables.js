// The parts of the views that are text: figures, and the tables of layers, events and runs.

import { element } from "./dom.js";
import { titleOf } from "./findings.js";
import { swatch } from "./legend.js";
import { counted, whole } from "./numbers.js";

const MOST_EVENT_ROWS = 200;
export const MOST_COMPARED = 12;

/** The `numeric` columns after the first are flush right. */
export function table({ title, columns, numeric, rows, left_out }, ...extras) {
  const cell = (tag, content, i) =>
    element(i > 0 && i <= numeric ? `${tag}.number` : tag, {}, content);
  return element(
    "section.card.listing",
    {},
    element("header", {}, element("h3", {}, title), extras),
    element(
      "div.scroller",
      {},
      element(
        "table",
        {},
        element(
          "thead",
          {},
          element(
            "tr",
            {},
            columns.map((name, i) => cell("th", name, i)),
          ),
        ),
        element(
          "tbody",
          {},
          rows.map((row) =>
            element(
              "tr",
              {},
              row.map((content, i) => cell("td", content, i)),
            ),
          ),
        ),
      ),
    ),
    left_out > 0 && element("p.caption", {}, `${counted(left_out, "more row")} not shown.`),
  );
}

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

export function layersNode({ rows, until }) {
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
  return table({
    title: "Layers",
    numeric: 4,
    columns: [
      "Layer",
      "First ‖g‖",
      `Latest ‖g‖${gradient}`,
      "First ‖θ‖",
      `Latest ‖θ‖${weight}`,
      "Gradient",
    ],
    rows: rows.map(({ layer, norms, marks }) => [
      element("code", {}, layer),
      ...norms,
      marks.map(verdict),
    ]),
  });
}

export function eventsNode({ events, lane, window }, choose) {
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
  return table(
    {
      title: "Events, latest first",
      columns: ["Kind", "Step", "Epoch", "Details"],
      numeric: 2,
      left_out: total - shown.length,
      rows: shown.map((row) => [row.lane, whole(row.step), row.epoch, details(row)]),
    },
    element(
      "div.chips",
      { role: "group", "aria-label": "Kind of event" },
      events.counts.map(([name, count]) => chip(name, count)),
    ),
  );
}

export function runsNode({ runs, compared, details, keys }, toggle) {
  const columns = ["Step", "Mini-batch loss", "Validation loss", "Validation accuracy"];
  const row = (name) => {
    const isChosen = compared.includes(name);
    const {
      facts = [],
      codes = [],
      status = "",
      key = -1,
    } = details.find((detail) => detail.run === name) ?? {};
    const box = element("input", {
      type: "checkbox",
      checked: isChosen,
      disabled: !isChosen && compared.length >= MOST_COMPARED,
      "data-focus": name,
      onchange: () => toggle(name),
    });
    return [
      element(
        "label.run",
        {},
        box,
        keys[key] ? swatch(keys[key]) : element("span.stroke.unused"),
        name,
      ),
      ...columns.map((label) => facts.find((fact) => fact[0] === label)?.[1] ?? ""),
      [
        codes
          .slice(0, 3)
          .map(([code, severity]) => element(`span.badge.${severity}`, {}, titleOf(code))),
        status,
      ],
    ];
  };
  const node = table({
    title: `Runs (${compared.length} of ${whole(runs.length)} overlaid)`,
    columns: ["Run", ...columns, "Findings"],
    numeric: 4,
    rows: runs.map(row),
  });
  node.classList.add("runs");
  return node;
}
