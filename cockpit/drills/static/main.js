// The page of the drills: it sends what the player does, and shows each observation.

import { dropToken } from "../static/address.js";
import { byId, element, fill, setText } from "../static/dom.js";
import { onThemeChange, toggleTheme } from "../static/theme.js";
import { setUpControls, showControls } from "./controls.js";
import { drawCurves } from "./curves.js";
import { showEvidence } from "./evidence.js";
import { Link } from "./link.js";
import { showFigures, showSummary, showTimeline } from "./progress.js";
import { named, sentence } from "./words.js";

const DIFFICULTY_TONES = { easy: "good", medium: "warning", hard: "error", any: "info" };
const STATUSES = {
  ready: ["good", "Connected"],
  busy: ["info", "Working"],
  restoring: ["info", "Restoring the episode"],
  offline: ["error", "Reconnecting"],
};

dropToken();
const catalogue = await (await fetch("catalogue")).json();
const tasks = [...catalogue.tasks, { task_id: "random", difficulty: "any" }];
const link = new Link({ onStatus, onObservation, onRefusal });
let opening; // The request that began the episode.
let first;
let latest;
let lastAction;

function send(type, data) {
  byId("refusal").hidden = true;
  link.send({ type, data });
}

/** The same action twice in a row can only cost. An edit is another once the script has changed. */
function act(action) {
  const key = JSON.stringify([action, action.line && latest.code_snippet.code]);
  if (key === lastAction) return notify("That is the same as your last action, so it was left out.");
  lastAction = key;
  send("step", action);
}

function start(type) {
  if (!byId("start").reportValidity()) return;
  lastAction = undefined;
  send(type, { task_id: byId("task").value, seed: byId("seed").valueAsNumber });
}

/** By its second click, the button may have done its work, or another may have taken its place. */
function ignoreDoubleClick(event) {
  if (event.detail < 2 || !event.target.closest("button:not(#theme)")) return;
  event.preventDefault();
  event.stopPropagation();
}

function startNext() {
  const { task_id, seed } = opening.data;
  const isMystery = task_id === "random";
  byId("task").selectedIndex = tasks.findIndex((task) => task.task_id === task_id) + !isMystery;
  byId("seed").value = seed + isMystery;
  start("reset");
}

function onStatus(status) {
  const [tone, text] = STATUSES[status];
  const { type, data } = link.pending ?? {};
  const trains = status === "busy" && (type !== "step" || data.action_type === "restart_run");
  byId("welcome").hidden = Boolean(latest) || status === "restoring";
  byId("connection").className = `pill ${tone}`;
  setText(byId("connection"), trains ? (type === "baseline" ? "Baseline playing" : "Training") : text);
  document.body.classList.toggle("training", trains || status === "restoring");
}

function notify(text) {
  setText(byId("refusal"), text);
  byId("refusal").hidden = false;
}

function onRefusal(message) {
  lastAction = undefined;
  notify(`${sentence(message)}.`);
}

function onObservation(episode) {
  if (!latest) [byId("task").value, byId("seed").value] = [episode.opening.data.task_id, episode.opening.data.seed];
  ({ opening, first, latest } = episode);
  byId("welcome").hidden = true;
  byId("episode").hidden = false;
  showControls(latest);
  showEvidence(latest, act);
  showSummary(latest, startNext);
  showTimeline(latest);
  showFigures(latest, earlierRun(), title());
  drawCurves(latest, earlierRun());
}

/** The broken run, once another has taken its place. */
function earlierRun() {
  return String(first.val_loss_history) === String(latest.val_loss_history) ? null : first;
}

function title() {
  const { task_id, seed } = opening.data;
  const { difficulty } = tasks.find((task) => task.task_id === task_id);
  const details = [task_id !== "random" && difficulty, `seed ${seed}`, opening.type === "baseline" && "baseline"];
  return { name: named(task_id), detail: sentence(details.filter(Boolean).join(" · ")) };
}

function taskButton({ task_id, difficulty }) {
  const onclick = () => {
    byId("task").value = task_id;
    start("reset");
  };
  const badge = element(`span.badge.${DIFFICULTY_TONES[difficulty]}`, {}, difficulty);
  return element("button.card", { type: "button", onclick }, element("b", {}, named(task_id)), " ", badge);
}

const option = ({ task_id, difficulty }) =>
  element("option", { value: task_id }, task_id === "random" ? named(task_id) : `${named(task_id)} · ${difficulty}`);
fill(byId("task"), tasks.map(option));
fill(byId("tasks"), tasks.map(taskButton));
setUpControls(catalogue, act);
byId("start").addEventListener("submit", (event) => {
  event.preventDefault();
  start(event.submitter.value);
});
document.addEventListener("click", ignoreDoubleClick, { capture: true });
byId("theme").addEventListener("click", toggleTheme);
onThemeChange(() => latest && drawCurves(latest, earlierRun()));
