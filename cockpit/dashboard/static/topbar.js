// The run, the tabs, the connection, and the notice under them.

import { byId, element, fill, setText } from "./dom.js";
import { counted } from "./numbers.js";
import { VIEWS } from "./views.js";

const LINKS = {
  connecting: ["", "Connecting…"],
  connected: ["good", "Connected"],
  growing: ["good growing", "Live"],
  lost: ["warning", "Reconnecting…"],
  refused: ["error", "Token needed"],
  stored: ["", "Report"],
};
const REFUSED = "The server has a new token. Open the address that it printed.";
const CUT_SHORT =
  "This folder holds more runs than are listed. Serve a folder further down to see the others.";

export function topbar(change) {
  const tabs = Object.entries(VIEWS).map(([view, name], index) =>
    element(
      "button.tab",
      {
        id: `tab-${view}`,
        role: "tab",
        "data-view": view,
        "aria-controls": "view",
        title: `${name} (${index + 1})`,
        onclick: () => change({ view }),
      },
      name,
    ),
  );
  const count = element("span.badge", { hidden: true });
  tabs[0].append(count);
  fill(byId("tabs"), tabs);
  byId("tabs").addEventListener("keydown", (event) => {
    const shown = tabs.filter((tab) => !tab.hidden);
    const place = shown.indexOf(event.target);
    const next = { ArrowLeft: place - 1, ArrowRight: (place + 1) % shown.length, Home: 0, End: -1 }[
      event.key
    ];
    if (next === undefined) return;
    event.preventDefault();
    shown.at(next).click();
    shown.at(next).focus();
  });
  const choice = byId("run-choice");
  choice.addEventListener("change", () => change({ run: choice.value, window: null, step: null }));
  let listed = "";

  function renderRun(state, run) {
    choice.hidden = !state.is_folder || !state.runs.length;
    byId("run-name").classList.toggle("visually-hidden", !choice.hidden);
    const labels = new Map(state.runs);
    if (!labels.has(run)) labels.set(run, run);
    const label = labels.get(run);
    setText(byId("run-name"), label);
    [byId("run-name").title, choice.title] = [label, [...new Set([label, run])].join("\n")];
    document.title = label ? `${label} · Cockpit` : "Cockpit";
    const options = JSON.stringify([...labels]);
    if (listed !== options)
      fill(
        choice,
        [...labels].map(([value, text]) => element("option", { value }, text)),
      );
    listed = options;
    if (choice.value !== run) choice.value = run;
  }

  function render({ state, request, link, error }) {
    const [tone, text] = LINKS[link === "connected" && state?.status.is_growing ? "growing" : link];
    byId("connection").className = `pill ${tone}`;
    setText(byId("connection"), text);
    for (const tab of tabs) {
      tab.ariaSelected = tab.dataset.view === request.view;
      tab.tabIndex = tab.dataset.view === request.view ? 0 : -1;
    }
    tabs.at(-1).hidden = !state?.is_folder;
    byId("view").setAttribute("aria-labelledby", `tab-${request.view}`);
    const faults = state?.head?.findings.filter((finding) => finding.severity !== "info") ?? [];
    count.hidden = !faults.length;
    count.className = `badge ${faults.some((finding) => finding.severity === "error") ? "error" : "warning"}`;
    count.title = counted(faults.length, "finding");
    setText(count, String(faults.length));
    if (state) renderRun(state, (state.is_folder && request.run) || state.run || "");

    const trouble = link === "refused" ? REFUSED : error;
    const notice = trouble || state?.status.text || (state?.is_cut_short ? CUT_SHORT : "");
    byId("notice").hidden = !notice;
    byId("notice").className = `notice ${trouble ? "error" : state?.status.tone}`;
    setText(byId("notice"), notice);
  }

  const keys = Object.fromEntries(
    tabs.map((tab, index) => [index + 1, () => tab.hidden || tab.click()]),
  );
  return { render, keys };
}
