// The tables of the view "compare", and the choice of the settings that are overlaid.

import { arrange, element } from "./dom.js";
import { titleOf } from "./findings.js";
import { legendKey, swatch } from "./legend.js";
import { listing } from "./listing.js";
import { whole } from "./numbers.js";

export const MOST_COMPARED = 12;
const FIRST_COMPARED = 6;

/** The best settings, and that of the run on display. Each is known by one of its runs. */
export function firstCompared({ run, sheet }) {
  const { rows } = sheet.standings;
  const own = rows.findIndex((row) => row.runs.includes(run));
  const best = own < FIRST_COMPARED ? FIRST_COMPARED : FIRST_COMPARED - 1;
  return rows.filter((_, i) => i < best || i === own).map((row) => row.runs[0]);
}

/** A setting's place gives its colour, so one that goes leaves a gap, which the next one takes. */
function toggled(compared, runs) {
  if (compared.some((name) => runs.includes(name)))
    return compared.map((name) => (runs.includes(name) ? "" : name));
  const free = compared.indexOf("");
  return free < 0 ? [...compared, runs[0]] : compared.with(free, runs[0]);
}

/** With a gap for a run that is gone, and for one that has joined another's setting. */
function standing(compared, rows) {
  const settings = compared.map((name) => rows.find((row) => row.runs.includes(name)));
  return compared.map((name, i) => (settings[i] && settings.indexOf(settings[i]) === i ? name : ""));
}

function remarksOn({ runs, trouble }, details) {
  const known = details.filter((detail) => runs.includes(detail.run));
  const codes = [...new Map(known.flatMap((detail) => detail.codes))];
  const status = known.map((detail) => detail.status).find(Boolean) ?? trouble;
  if (!codes.length && !status) return known.length > 0 && element("span.muted", {}, "none");
  return [
    codes.slice(0, 3).map(([code, severity]) => element(`span.badge.${severity}`, {}, titleOf(code))),
    status,
  ];
}

/** Their rows come in an order that means something. A table without rows has only its note. */
function differencesNode(deck, tables) {
  const { node } = deck.keep("differences", () => {
    const node = element("div.differences");
    return { node, remove: () => node.remove() };
  });
  const nodeOf = (table) =>
    listing(deck, table.title, {
      ...table,
      columns: table.rows.length ? table.columns : [],
      isFixed: true,
    });
  arrange(node, tables.map(nodeOf));
  return node;
}

export function comparisonNodes(deck, { sheet }, request, theme) {
  const { standings, runs: details, legend: keys = [], differences = [] } = sheet;
  const compared = standing(request.compared ?? [], standings.rows);
  const count = compared.filter(Boolean).length;
  const cellsOf = (row) => {
    const place = compared.findIndex((name) => row.runs.includes(name));
    const key = keys.find((key) => key.place === place);
    const box = element("input", {
      type: "checkbox",
      checked: place >= 0,
      disabled: place < 0 && count >= MOST_COMPARED,
      "data-focus": row.runs[0],
      onchange: () => deck.actions.change({ compared: toggled(compared, row.runs) }),
    });
    const name = element(
      "label.run",
      { title: row.runs.join("\n") },
      box,
      key ? swatch(key) : element("span.stroke.unused"),
      element("span.run-label", {}, row.label),
      row.badge && element("span.badge.good", {}, row.badge),
    );
    const ages = row.ages && element("span.ages", {}, row.ages);
    return [[name, ages], ...row.cells, remarksOn(row, details)];
  };
  const data = {
    ...standings,
    title: `Runs (${count} of ${whole(standings.rows.length)} settings overlaid)`,
    columns: ["Run", ...standings.columns, "Findings, if overlaid"],
    numeric: standings.columns.length,
    drawn: [compared, details, keys, theme],
  };
  return [
    listing(deck, "runs", data, cellsOf),
    differences.length > 0 && differencesNode(deck, differences),
    keys.length > 0 &&
      deck.built("run keys", [keys, theme], () =>
        element(
          "div.legend.pinned",
          {},
          keys.map(legendKey),
          element("span.muted", {}, "Quantities with many steps are moving averages."),
        ),
      ),
  ];
}
