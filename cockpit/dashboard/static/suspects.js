// The examples whose labels may be wrong, the most suspect first.

import { element } from "./dom.js";
import { listing } from "./listing.js";

export function suspectsHeadline(deck, { headline, rows }) {
  const tone = rows.some((row) => row.at(-1)) ? "warning" : "info";
  return deck.built("suspects headline", [headline, tone], () =>
    element(`p.notice.${tone}`, {}, headline),
  );
}

export function suspectsNode(deck, { columns, numeric, rows }) {
  const data = { title: "Examples, the most suspect first", columns, numeric, rows };
  return listing(deck, "examples", data, ([id, ...cells]) => [
    element("code", {}, id),
    ...cells.slice(0, -1),
    cells.at(-1) && element("span.badge.error", {}, "flagged"),
  ]);
}
