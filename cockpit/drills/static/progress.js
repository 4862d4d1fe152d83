// How the episode is going: the headline figures, the timeline, and at its end the summary.

import { byId, element, fill, setText } from "../static/dom.js";
import { named, number, percent, signed, toneOf } from "./words.js";

export function showFigures(now, first, title) {
  const figure = (name, value, aside, tone = "plain") =>
    element(`div.${tone}`, {}, element("dt", {}, name), element("dd", {}, value, aside && element("small", {}, aside)));
  const last = (name, key, format) => figure(name, format(now[key].at(-1)), first && `was ${format(first[key].at(-1))}`);
  const total = now.episode_state.total_reward;
  fill(
    byId("figures"),
    figure(title.detail, title.name),
    last("Training loss", "training_loss_history", number),
    last("Validation loss", "val_loss_history", number),
    last("Validation accuracy", "val_accuracy_history", percent),
    figure("Reward", signed(total), "of 1.00", toneOf(total)),
  );
}

export function showTimeline({ timeline, episode_state }) {
  const list = byId("timeline");
  if (timeline.length === 0) fill(list, element("li.muted.empty", {}, "No action yet. Look before you fix."));
  else list.querySelector(".empty")?.remove();
  // Only new entries are added, so that a screen reader announces only those.
  for (const { action_type, reward, message } of timeline.slice(list.children.length)) {
    const head = element("div.row", {}, element("b", {}, named(action_type)), element("span.spacer"), element("span.badge", {}, signed(reward)));
    list.append(element(`li.${toneOf(reward)}`, {}, head, element("p.muted", {}, message)));
  }
  list.scrollTop = list.scrollHeight;
  setText(byId("steps"), `${episode_state.step_count} of ${episode_state.max_steps} actions`);
}

export function showSummary({ summary }, next) {
  const node = byId("summary");
  node.hidden = summary === null;
  if (summary === null) return;
  const { diagnosis, diagnosis_correct: isRight, fix_helped: isRepaired } = summary;
  const [tone, verdict] = isRight && isRepaired ? ["good", "Solved"] : isRight || isRepaired ? ["warning", "Half solved"] : ["error", "Not solved"];
  const pill = (isGood, text) => element(`span.pill.${isGood ? "good" : "error"}`, {}, text);
  const said = diagnosis === null ? "Out of actions" : isRight ? "Right diagnosis" : `Wrong diagnosis: ${named(diagnosis)}`;
  const yourFix = [element("h3", {}, "Your fix"), element("p", {}, summary.fix_verdict)];
  node.className = `card wide ${tone}`;
  fill(
    node,
    element(
      "div.row.verdict",
      {},
      element("h2", {}, element("span", {}, verdict), ` · ${named(summary.fault)}`),
      element("span.spacer"),
      pill(isRight, said),
      pill(isRepaired, isRepaired ? "Run repaired" : "Run not repaired"),
      element("button.primary", { type: "button", onclick: next }, "Next drill"),
    ),
    element(
      "div.halves",
      {},
      element("div", {}, element("h3", {}, "What was wrong"), element("p", {}, summary.explanation), !isRepaired && yourFix),
      element("div", {}, element("h3", {}, "What Cockpit finds in the broken run's log"), findings(summary.findings)),
    ),
  );
  node.focus({ preventScroll: true });
  scrollTo({ top: 0 });
}

function findings(found) {
  if (found.length === 0) return element("p.muted", {}, "Nothing.");
  return found.map(({ code, severity, message }) => element("p", {}, element(`code.finding.${severity}`, {}, code), " ", message));
}
