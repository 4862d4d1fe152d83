// The page: it sends a request to its source, a server or a report's own data, and shows the state that comes back.

import { dropToken } from "./address.js";
import { toggleChecks } from "./checks.js";
import { firstCompared } from "./compare.js";
import { Deck } from "./deck.js";
import { arrange, byId } from "./dom.js";
import { liveSource } from "./live.js";
import { showSpike } from "./spikes.js";
import { storedSource } from "./stored.js";
import { onThemeChange, toggleTheme } from "./theme.js";
import { toolbar } from "./toolbar.js";
import { hideTooltip } from "./tooltip.js";
import { topbar } from "./topbar.js";
import { viewNodes } from "./views.js";
import { requestFromAddress, writeAddress } from "./view_request.js";

const report = byId("report");
const page = { state: null, request: requestFromAddress(), link: "connecting", error: "" };
const top = topbar(change);
const steps = toolbar(() => page, change);
const deck = new Deck({
  ...steps,
  change,
  setLog,
  render,
  showSpike: (step) => showSpike(page.state.head.spikes, step, steps),
});
let isScheduled = false;

function isAnswered() {
  const { state, request } = page;
  return state?.view === request.view && (!state.is_folder || state.run === request.run);
}

function render() {
  const { state, request } = page;
  top.render(page);
  steps.render();
  // Until the answer comes, the last view stays, dimmed.
  byId("view").ariaBusy = !isAnswered();
  if (!isAnswered()) return;
  if (byId("view").dataset.view !== request.view) {
    byId("view").dataset.view = request.view;
    hideTooltip();
    const tab = byId(`tab-${request.view}`);
    byId("tabs").scrollLeft = tab.offsetLeft - (innerWidth - tab.offsetWidth) / 2;
    scrollTo(0, 0);
  }
  arrange(byId("view"), state.sheet ? viewNodes(deck, state, request) : []);
  deck.sweep();
}

/** A tab in the background takes every state, and renders only the last. */
function renderSoon() {
  if (isScheduled) return;
  isScheduled = true;
  requestAnimationFrame(() => {
    isScheduled = false;
    render();
  });
}

/** The reader's doing. Back returns from another run or view, and into or out of a zoom. */
function change(changes) {
  const place = ({ run, view, window }) => JSON.stringify([run, view, Boolean(window)]);
  amend(changes, place(page.request) !== place({ ...page.request, ...changes }));
}

function setLog(name, isOn) {
  change({ isLog: new Map(page.request.isLog).set(name, isOn) });
}

function amend(changes, isNewPlace = false) {
  const request = (page.request = { ...page.request, ...changes });
  if (request.view === "compare" && report) request.view = "overview";
  const { isLog, ...watched } = request;
  page.error = "";
  source.watch(watched);
  writeAddress(request, isNewPlace);
  render();
  reconcile();
}

/** Fill in what the request leaves open, and take out of it what the run does not have. */
function reconcile() {
  const { state, request } = page;
  if (!state) return;
  // Stay with the run that the server chose, also when another is written to.
  if (state.is_folder && state.run && !request.run) return amend({ run: state.run });
  if (!isAnswered()) return;
  if (request.view === "compare" && !request.compared && state.sheet?.standings.rows.length)
    return amend({ compared: firstCompared(state) });
  if (!state.head) return;
  if (request.view === "compare" && !state.is_folder) return amend({ view: "overview" });
  const existing = steps.existing();
  if (existing) amend(existing);
}

function onState(state) {
  const before = page.state;
  page.state = state;
  const isReplaced =
    before?.run === state.run && state.status.generation > before.status.generation;
  if (isReplaced) amend({ window: null, step: null });
  reconcile();
  renderSoon();
}

function noting(field) {
  return (value) => {
    page[field] = value;
    renderSoon();
  };
}

const listeners = { onState, onLink: noting("link"), onError: noting("error") };
const source = report ? storedSource(report.textContent, listeners) : liveSource(listeners);
const keys = {
  ...top.keys,
  ...steps.keys,
  c: toggleChecks,
  t: toggleTheme,
  "?": () => byId("shortcuts").showModal(),
};

addEventListener("keydown", (event) => {
  const isTaken =
    event.ctrlKey ||
    event.metaKey ||
    event.altKey ||
    event.target.matches("select, .filter") ||
    document.querySelector("dialog[open]");
  if (!isTaken && Object.hasOwn(keys, event.key.toLowerCase())) keys[event.key.toLowerCase()]();
});
addEventListener("hashchange", () => amend(requestFromAddress()));
addEventListener("scroll", hideTooltip);
byId("theme").addEventListener("click", toggleTheme);
byId("help").addEventListener("click", keys["?"]);
byId("close-shortcuts").addEventListener("click", () => byId("shortcuts").close());
onThemeChange(render);
dropToken();
amend({});
