// What the reader wants to see. It lives in the address, so a link or a reload shows the same.

import { setAddress } from "./address.js";
import { MOST_COMPARED } from "./compare.js";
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
    compared: query.has("with") ? query.getAll("with").slice(0, MOST_COMPARED) : null,
    // By instrument, where the reader has chosen.
    isLog: new Map([
      ...query.getAll("linear-y").map((name) => [name, false]),
      ...query.getAll("log-y").map((name) => [name, true]),
    ]),
  };
}

/** With `isNewPlace`, Back returns to the request before. */
export function writeAddress({ run, view, window, step, log_steps, compared, isLog }, isNewPlace) {
  const pairs = [
    ["run", run],
    ["view", view],
    ["from", window?.[0]],
    ["to", window?.[1]],
    ["step", step],
    ["log", log_steps ? 1 : null],
    ...[...isLog].map(([name, isOn]) => [isOn ? "log-y" : "linear-y", name]),
    ...(compared ?? []).map((name) => ["with", name]),
  ];
  const query = new URLSearchParams(pairs.filter(([, value]) => value != null));
  setAddress(new URL(`#${query}`, location.href), isNewPlace);
}
