// The page of the drills: it sends what the player does, and shows each observation.

import { byId, element, fill, setText } from "../static/dom.js";
import { onThemeChange, toggleTheme } from "../static/theme.js";
import { setUpControls, showControls } from "./controls.js";
import { drawCurves } from "./curves.js";
import { showEvidence } from "./evidence.js";
import { Link } from "./link.js";
import { showFigures, showSummary, showTimeline } from "./progress.js";
import { named, sentence } from "./words.js";

const DIFFICULTY_TONES = { easy: "good", medium: "warning", hard: "error", any: "info" };

const catalogue = await (await fetch(`catalogue${location.search}`)).json();
const tasks = [...catalogue.tasks, { task_id: "random", difficulty: "any" }];
const link = new Link({ onStatus, onObservation, onRefusal });
let opening; // The request that began the episode.
let first;
let latest;

function send(type, data) {
  byId("refusal").hidden = true;
  link.send({ type, data });
}

function act(action) {
  send("step", action);
}

function start(type) {
  if (byId("start").reportValidity()) send(type, { task_id: byId("task").value, seed: byId("seed").valueAsNumber });
}

function startNext() {
  const { task_id, seed } = opening.data;
  const isMystery = task_id === "random";
  byId("task").selectedIndex = tasks.findIndex((task) => task.task_id === task_id) + !isMystery;
  byId("seed").value = seed + isMystery;
  start("reset");
}

function onStatus(status) {
  const [tone, text] = { ready: ["good", "Connected"], busy: ["info", "Working"], offline: ["error", "Reconnecting"] }[status];
  const { type, data } = link.pending ?? {};
  const trains = status === "busy" && (type !== "step" || data.action_type === "restart_run");
  byId("connection").className = `pill ${tone}`;
  setText(byId("connection"), trains ? (type === "baseline" ? "Baseline playing" : "Training") : text);
  document.body.classList.toggle("training", trains);
}

function onRefusal(message) {
  setText(byId("refusal"), `${sentence(message)}.`);
  byId("refusal").hidden = false;
}

function onObservation(observation, request) {
  latest = observation;
  if (observation.episode_state.step_count === 0) [opening, first] = [request, observation];
  byId("welcome").hidden = true;
  byId("episode").hidden = false;
  showControls(observation);
  showEvidence(observation, act);
  showSummary(observation, startNext);
  showTimeline(observation);
  showFigures(observation, earlierRun(), title());
  drawCurves(observation, earlierRun());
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
byId("theme").addEventListener("click", toggleTheme);
onThemeChange(() => latest && drawCurves(latest, earlierRun()));
