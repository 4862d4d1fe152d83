// Every check of diagnosis: a tile with counts for each invariant, and the rows of those that are open.

import { arrange, byId, element, setText } from "./dom.js";
import { prose, showFinding, titleOf } from "./findings.js";

const STATUSES = new Map([
  ["failed", { sign: "✕", tone: "error" }],
  ["passed", { sign: "✓", tone: "good" }],
  ["not possible", { sign: "○", tone: "muted" }],
]);
const COLUMNS = ["Result", "Looked for", "What it saw"];
// By name, so that they stay open in another run and after another view.
const opened = new Set();

function statusNode(status, ...words) {
  const { sign, tone } = STATUSES.get(status);
  return element(
    `span.status.${tone}`,
    {},
    element("span.sign", { "aria-hidden": "true" }, sign),
    words,
  );
}

/** A tile has room for the signs alone. The card's header spells them out, also those of none. */
function countsNode(rows, isBrief) {
  const counts = [...STATUSES.keys()].map((status) => {
    const count = rows.filter((row) => row.status === status).length;
    const word = element(isBrief ? "span.visually-hidden" : "span", {}, ` ${status} `);
    const node = statusNode(status, element("span", { title: isBrief && status }, count, word));
    node.classList.toggle("none", !count);
    return (count > 0 || !isBrief) && node;
  });
  return element("span.counts", {}, counts);
}

function counts(deck, key, rows, isBrief) {
  const statuses = rows.map((row) => row.status);
  return deck.built(`counts of ${key}`, statuses, () => countsNode(rows, isBrief));
}

function tile(deck, group, rows, index) {
  const node = deck.keep(`invariant ${group}`, () => {
    const onclick = () => {
      if (!opened.delete(group)) opened.add(group);
      deck.actions.render();
      if (opened.has(group)) byId(`invariant-${index}`).scrollIntoView({ block: "nearest" });
    };
    return element("button.invariant", { onclick }, element("span", {}, group));
  });
  node.ariaExpanded = opened.has(group);
  node.setAttribute("aria-controls", `invariant-${index}`);
  node.classList.toggle("error", rows.some((row) => row.status === "failed"));
  arrange(node, [node.firstChild, counts(deck, group, rows, true)]);
  return node;
}

function lead(finding, codes, actions) {
  return element(
    "button.small",
    { "data-focus": finding.code, onclick: () => showFinding(finding, actions) },
    `${codes.includes(finding.code) ? "Finding" : "Explained by"}: ${titleOf(finding.code)}`,
  );
}

/** The row outlives updates: the browser holds the scroll position by it, and the focus in it. */
function rowNode(deck, { name, status, saw, codes, findings }) {
  const row = deck.keep(`check ${name}`, () =>
    element("tr", {}, element("td"), element("th", { scope: "row" }, name), element("td")),
  );
  row.dataset.status = status;
  arrange(row.cells[0], [deck.built(`status of ${name}`, status, () => statusNode(status, status))]);
  arrange(row.cells[2], [
    deck.built(`saw of ${name}`, saw, () => element("p", {}, prose(saw))),
    deck.built(`findings of ${name}`, findings, () =>
      element("div.chips", {}, findings.map((finding) => lead(finding, codes, deck.actions))),
    ),
  ]);
  return row;
}

function groupNode(deck, group, rows, index) {
  const body = deck.keep(`checks of ${group}`, () => {
    const heading = element("th", { scope: "rowgroup", colspan: COLUMNS.length }, group);
    return element("tbody", {}, element("tr", {}, heading));
  });
  body.id = `invariant-${index}`;
  // Not `hidden`, since paper shows them all.
  body.classList.toggle("open", opened.has(group));
  arrange(body, [body.firstChild, ...rows.map((row) => rowNode(deck, row))]);
  return body;
}

/** The key of the page: from anywhere in the overview to the whole list, and closed again. */
export function toggleChecks() {
  byId("all-checks")?.click();
  byId("all-checks")?.focus();
  byId("all-checks")?.scrollIntoView();
}

function frame() {
  const titles = COLUMNS.map((name) => element("th", { scope: "col" }, name));
  return element(
    "section.card.checks",
    { "aria-label": "Checks" },
    element("header", {}, element("h3", {}, "Checks")),
    element("div.invariants"),
    element("table", {}, element("thead", {}, element("tr", {}, titles))),
  );
}

export function checksNode(deck, { rows, remark }) {
  if (remark) return deck.built("checks note", remark, () => element("p.notice.warning", {}, remark));
  const names = [...new Set(rows.map((row) => row.group))];
  const groups = names.map((name) => [name, rows.filter((row) => row.group === name)]);
  const isAllOpen = names.every((name) => opened.has(name));
  const all = deck.keep("all checks", () =>
    element("button.small", { id: "all-checks", title: "All checks (C)" }),
  );
  all.onclick = () => {
    names.forEach((name) => (isAllOpen ? opened.delete(name) : opened.add(name)));
    deck.actions.render();
  };
  setText(all, isAllOpen ? "Hide all" : "Show what each saw");

  const node = deck.keep("checks", frame);
  const [header, tiles, table] = node.children;
  arrange(header, [header.firstChild, counts(deck, "all checks", rows, false), all]);
  arrange(tiles, groups.map((group, index) => tile(deck, ...group, index)));
  arrange(table, [table.tHead, ...groups.map((group, index) => groupNode(deck, ...group, index))]);
  return node;
}
