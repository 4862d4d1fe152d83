// The page: it sends a request to its source, a server or a report's own data, and shows the state that comes back.

import { dropToken } from "./address.js";
import { Deck } from "./deck.js";
import { arrange, byId } from "./dom.js";
import { liveSource } from "./live.js";
import { storedSource } from "./stored.js";
import { onThemeChange, toggleTheme } from "./theme.js";
import { toolbar } from "./toolbar.js";
import { hideTooltip } from "./tooltip.js";
import { topbar } from "./topbar.js";
import { viewNodes } from "./views.js";
import { requestFromAddress, writeAddress } from "./view_request.js";

const FIRST_COMPARED = 4;
const report = byId("report");
const page = { state: null, request: requestFromAddress(), link: "connecting", error: "" };
const top = topbar(change);
const steps = toolbar(() => page, change);
const deck = new Deck({ ...steps, change, render });
let isScheduled = false;

function render() {
  const { state, request } = page;
  top.render(page);
  steps.render();
  // Until the answer comes, the last view stays, dimmed.
  const isAnswered = state?.view === request.view && (!state.is_folder || state.run === request.run);
  byId("view").ariaBusy = !isAnswered;
  if (!isAnswered) return;
  if (byId("view").dataset.view !== request.view) {
    byId("view").dataset.view = request.view;
    hideTooltip();
    scrollTo(0, 0);
  }
  arrange(
    byId("view"),
    state.sheet ? viewNodes(deck, state, { ...request, compared: request.compared ?? [] }) : [],
  );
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

function change(changes) {
  const { state } = page;
  const request = (page.request = { ...page.request, ...changes });
  if (request.view === "compare" && (report || state?.is_folder === false)) request.view = "overview";
  if (request.view === "compare" && !request.compared && state?.run) {
    const names = [...new Set([state.run, ...state.runs])].slice(0, FIRST_COMPARED);
    request.compared = state.runs.filter((name) => names.includes(name));
  }
  page.error = "";
  source.watch(request);
  writeAddress(request);
  render();
}

function onState(state) {
  const before = page.state;
  page.state = state;
  const isReplaced =
    before?.run === state.run && state.status.generation > before.status.generation;
  const lacksRuns =
    page.request.view === "compare" && (!state.is_folder || (!page.request.compared && state.run));
  if (isReplaced) change({ window: null, step: null });
  // Stay with the run that the server chose, also when another is written to.
  else if (state.is_folder && state.run && !page.request.run) change({ run: state.run });
  else if (lacksRuns) change({});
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
  t: toggleTheme,
  "?": () => byId("shortcuts").showModal(),
};

addEventListener("keydown", (event) => {
  const isTaken =
    event.ctrlKey ||
    event.metaKey ||
    event.altKey ||
    event.target.tagName === "SELECT" ||
    byId("shortcuts").open;
  if (!isTaken && Object.hasOwn(keys, event.key.toLowerCase())) keys[event.key.toLowerCase()]();
});
addEventListener("hashchange", () => change(requestFromAddress()));
addEventListener("scroll", hideTooltip);
byId("theme").addEventListener("click", toggleTheme);
byId("help").addEventListener("click", keys["?"]);
byId("close-shortcuts").addEventListener("click", () => byId("shortcuts").close());
onThemeChange(render);
dropToken();
change({});
