// The fixes and the diagnosis.

import { byId, element, fill } from "../static/dom.js";
import { named } from "./words.js";

let settings;
let config = null;

export function setUpControls(catalogue, act) {
  settings = catalogue.settings;
  const options = (names, label = named) => names.map((name) => element("option", { value: name }, label(name)));
  const onSubmit = (id, action) =>
    byId(id).addEventListener("submit", (event) => {
      event.preventDefault();
      act(action(Object.fromEntries(new FormData(event.target))));
    });

  fill(byId("target"), options(Object.keys(settings), String)).addEventListener("change", showValueField);
  fill(byId("callback").elements.value, options(catalogue.callbacks));
  fill(byId("optimizer").elements.value, options(catalogue.optimizers));
  fill(byId("diagnose").elements.diagnosis, element("option", { value: "" }, "The fault is…"), options(catalogue.diagnoses));
  showValueField();

  onSubmit("configure", ({ value }) => {
    const target = byId("target").value;
    const { choices } = settings[target];
    return { action_type: "modify_config", target, value: choices ? choices.find((choice) => String(choice) === value) : Number(value) };
  });
  onSubmit("callback", (fields) => ({ action_type: "add_callback", ...fields }));
  onSubmit("optimizer", (fields) => ({ action_type: "replace_optimizer", ...fields }));
  onSubmit("diagnose", (fields) => ({ action_type: "mark_diagnosed", ...fields }));
  for (const button of document.querySelectorAll("[data-action]")) {
    button.addEventListener("click", () => act({ action_type: button.dataset.action }));
  }
}

export function showControls({ current_config, episode_state, summary }) {
  const isNew = episode_state.step_count === 0;
  const hasChanged = JSON.stringify(config) !== JSON.stringify(current_config);
  config = current_config;
  if (isNew) byId("diagnose").reset();
  if (isNew || (hasChanged && !byId("configure").contains(document.activeElement))) showValueField();
  byId("controls").hidden = summary !== null;
  byId("restart").classList.toggle("primary", episode_state.restart_needed);
}

function showValueField() {
  const target = byId("target").value;
  const { choices, least, most, whole } = settings[target];
  const shared = { name: "value", "aria-label": "Value", required: true };
  const field = choices
    ? element("select", shared, choices.map((choice) => element("option", {}, String(choice))))
    : element("input", { ...shared, type: "number", min: least, max: most, step: whole ? 1 : "any", placeholder: "value" });
  if (config) field.value = String(config[target]);
  fill(byId("value-holder"), field);
}
