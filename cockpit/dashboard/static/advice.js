// The advice on the learning rate and the batch size.

import { element } from "./dom.js";
import { prose } from "./findings.js";

const TONES = { raise: "warning", lower: "warning", keep: "good", unknown: "muted" };

export function adviceNode(advice) {
  return element(
    "section.card.advice",
    { "aria-label": "Advice" },
    advice.map(({ setting, verdict, action, why }) =>
      element(
        `div.${TONES[verdict]}`,
        {},
        element("h3.verdict", {}, `Advice on the ${setting}`, element("span.pill", {}, action)),
        element("p.why", {}, prose(why)),
      ),
    ),
  );
}
