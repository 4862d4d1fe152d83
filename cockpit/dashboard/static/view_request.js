// What the reader wants to see. It lives in the address, so a link or a reload shows the same.

import { setAddress } from "./address.js";
import { MOST_COMPARED } from "./tables.js";
import { VIEWS } from "./views.js";

export function requestFromAddress() {
  const query = new URLSearchParams(location.hash.slice(1));
  const step = (name) => (/^-?\d{1,15}$/.test(query.get(name)) ? Number(query.get(name)) : null);
  const [first, last] = [step("from"), step("to")];
  return {
    run: query.get("run"),
    view: Object.hasOwn(VIEWS, query.get("view")) ? query.get("view") : "overview",
    window: first !== null && last !== null && first < last ? [first, last] : null,
    step: step("step"),
    log_steps: query.has("log"),
    compared: query.has("with") ? [...new Set(query.getAll("with"))].slice(0, MOST_COMPARED) : null,
  };
}

export function writeAddress({ run, view, window, step, log_steps, compared }) {
  const pairs = [
    ["run", run],
    ["view", view],
    ["from", window?.[0]],
    ["to", window?.[1]],
    ["step", step],
    ["log", log_steps ? 1 : null],
  ];
  const query = new URLSearchParams(
    [...pairs, ...(compared ?? []).map((name) => ["with", name])].filter(
      ([, value]) => value != null,
    ),
  );
  setAddress(new URL(`#${query}`, location.href));
}
