// The cards on display. They outlive updates, so that charts redraw in place and focus stays.

import { Card } from "./card.js";
import { arrange, element, setText } from "./dom.js";
import { markColor } from "./theme.js";

export class Deck {
  constructor(actions) {
    this.actions = actions;
    this.kept = new Map();
    this.used = new Set();
  }

  /** What `make` gave for `key`, as long as each update has asked for it. */
  keep(key, make) {
    if (!this.kept.has(key)) this.kept.set(key, make());
    this.used.add(key);
    return this.kept.get(key);
  }

  /** A node that is made anew only when `data` changes. */
  built(key, data, make) {
    const slot = this.keep(key, () => ({ remove: () => slot.node.remove() }));
    const text = JSON.stringify(data);
    if (slot.text !== text) {
      const focused =
        slot.node?.contains(document.activeElement) && document.activeElement.dataset.focus;
      const fresh = make(data);
      slot.node?.replaceWith(fresh);
      Object.assign(slot, { text, node: fresh });
      if (focused)
        fresh
          .querySelector(`[data-focus="${CSS.escape(focused)}"]`)
          ?.focus({ preventScroll: true });
    }
    return slot.node;
  }

  /** End an update: drop what it did not ask for. */
  sweep() {
    for (const [key, item] of this.kept) {
      if (this.used.has(key)) continue;
      item.remove();
      this.kept.delete(key);
    }
    this.used.clear();
  }

  card(place, name, state, request, cursor = request.step) {
    const card = this.keep(`${place} ${name}`, () => new Card(name, this.actions));
    // Detail for another window would leave part of this one blank.
    const zoomed =
      request.window && String(state.zoomed?.window) === String(request.window) ? state.zoomed : null;
    const moment = request.step === null ? null : state.moment;
    card.show({
      panel: state.sheet.panels[name],
      zoomed: zoomed?.panels[name],
      moment: moment?.panels[name],
      isFitted: state.view === "compare",
      window: request.window,
      logSteps: state.log_steps,
      isLog: request.isLog.get(name),
      theme: document.documentElement.dataset.theme,
      cursor,
    });
    return card.node;
  }

  /** The rows of a sheet, with their headings. */
  rows(rows, state, request) {
    return rows.map((row, index) => {
      const node = this.keep(`${state.view} row ${index}`, () => element("div.row"));
      node.style.setProperty(
        "--columns",
        row.widths.map((width) => `minmax(0, ${width}fr)`).join(" "),
      );
      const headings = row.headings.map(({ text, color, span }, place) => {
        const heading = this.keep(`${state.view} heading ${index} ${place}`, () =>
          element("h2.heading"),
        );
        heading.style.setProperty("--span", span);
        heading.style.setProperty("--tone", markColor(color));
        setText(heading, text);
        return heading;
      });
      const cards = row.panels.map((name) => this.card(state.view, name, state, request));
      const [caption, ...others] = new Set(
        row.panels.map((name) => state.sheet.panels[name].caption),
      );
      const isShared = node.classList.toggle("one-caption", cards.length > 2 && !others.length);
      const shared = isShared
        ? [
            this.built(`${state.view} caption ${index}`, caption, () =>
              element("p.caption", {}, caption),
            ),
          ]
        : [];
      arrange(node, [...headings, ...cards, ...shared]);
      return node;
    });
  }
}
