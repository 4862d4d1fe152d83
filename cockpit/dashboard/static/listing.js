// A table in a card. It outlives updates, and so do its order, its filter and its scroll position.

import { arrange, element, setText } from "./dom.js";
import { counted, parsed, whole } from "./numbers.js";

const FILTERED_FROM = 12;
const byName = new Intl.Collator("en", { numeric: true }).compare;

/** Cells without a value come last, whichever way a column is sorted. */
function sorted(rows, { column, sign }, isNumeric) {
  const valueOf = (row) => {
    const text = row.cells[column].textContent.trim();
    return isNumeric ? parsed(text) : text || null;
  };
  const compare = isNumeric ? (a, b) => (a > b) - (a < b) : byName;
  return rows
    .map((row) => [valueOf(row), row])
    .sort(([a], [b]) => (a === null) - (b === null) || (a === null ? 0 : sign * compare(a, b)))
    .map(([, row]) => row);
}

class Listing {
  constructor(redraw) {
    Object.assign(this, { redraw, order: null, title: element("h3"), caption: element("p.caption") });
    this.filter = element("input.filter", { type: "search", placeholder: "Filter", oninput: redraw });
    [this.header, this.table] = [element("header"), element("table")];
    const scroller = element("div.scroller", {}, this.table);
    this.node = element("section.card.listing", {}, this.header, scroller, this.caption);
  }

  remove() {
    this.node.remove();
  }

  /** Upwards, downwards, and then as the rows came. */
  sortBy(column) {
    const sign = this.order?.column === column ? this.order.sign : 0;
    this.order = sign < 0 ? null : { column, sign: sign ? -1 : 1 };
    this.redraw();
  }

  head({ columns, numeric, isFixed }) {
    const cell = (name, i) =>
      element(
        i > 0 && i <= numeric ? "th.number" : "th",
        {
          "aria-sort":
            this.order?.column === i && (this.order.sign > 0 ? "ascending" : "descending"),
        },
        isFixed
          ? name
          : element("button.sort", { "data-focus": `${i}`, onclick: () => this.sortBy(i) }, name),
      );
    return element("thead", {}, element("tr", {}, columns.map(cell)));
  }

  body({ columns, numeric }, cells) {
    const isNumeric = (i) => i > 0 && i <= numeric;
    const words = this.filter.value.toLowerCase().split(/\s+/);
    const cell = (content, i) => element(isNumeric(i) ? "td.number" : "td", {}, content);
    // Numbers are left out of the search, or "12" would find more than layer 12.
    const matches = (row) => {
      const texts = [...row.cells].filter((_, i) => !isNumeric(i)).map((td) => td.textContent);
      return words.every((word) => texts.join(" ").toLowerCase().includes(word));
    };
    const rows = cells.map((row) => element("tr", {}, row.map(cell))).filter(matches);
    const { order } = this;
    const isSorted = order?.column < columns.length;
    return element("tbody", {}, isSorted ? sorted(rows, order, isNumeric(order.column)) : rows);
  }
}

/**
 * The `numeric` columns after the first are flush right. `cellsOf` turns one of `rows` into its
 * cells, and is called again only if `data` has changed. `isFixed` rows are not sorted or filtered.
 */
export function listing(deck, key, data, cellsOf = (row) => row, extras = []) {
  const { title, columns, rows, left_out, isFixed, notes = [] } = data;
  const list = deck.keep(`listing ${key}`, () => new Listing(deck.actions.render));
  const shown = [list.order, list.filter.value];
  const body = deck.built(`rows of ${key}`, [data, shown], () => list.body(data, rows.map(cellsOf)));
  const head = deck.built(`head of ${key}`, [columns, list.order], () => list.head(data));
  arrange(list.table, [head, body]);
  arrange(list.header, [list.title, ...extras, list.filter]);
  list.node.dataset.listing = key;
  list.filter.hidden = isFixed || (rows.length < FILTERED_FROM && !list.filter.value);
  list.filter.ariaLabel = `Filter ${key}`;
  setText(list.title, title);
  const remarks = [
    body.rows.length < rows.length && `${whole(body.rows.length)} of ${counted(rows.length, "row")}.`,
    left_out > 0 && `${counted(left_out, "more row")} not shown.`,
    ...notes,
  ];
  setText(list.caption, remarks.filter(Boolean).join(" "));
  return list.node;
}
