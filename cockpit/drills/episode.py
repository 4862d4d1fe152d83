"""One attempt at one task: its state, and the reward for each action."""

from collections.abc import Mapping
from typing import Any

from cockpit.drills.actions import INSPECTIONS, apply_fix
from cockpit.drills.recipe import choice
from cockpit.drills.tasks import DIAGNOSES, TASKS
from cockpit.drills.training import TrainingHistory, train

# The best episode earns 1: 0.2 for the inspections, and 0.4 each for the rest.
INSPECTION = 0.05
REPAIR = 0.4
RIGHT_DIAGNOSIS = 0.4

REPEAT = -0.02
BLIND_FIX = -0.1
FURTHER_FIX = -0.05
AGAINST_THE_EVIDENCE = -0.1
FUTILE_RESTART = -0.05
WRONG_DIAGNOSIS = -0.4

MAX_STEPS = 30


class Episode:
    def __init__(self, task_id: str, seed: int) -> None:
        self.task_id, self.task = task_id, TASKS[task_id]
        # `recipe` has every fix so far, and `trained` those that `run` has seen.
        self.recipe, self.explanation = self.task.broken(seed)
        self.trained = self.recipe
        self.broken = self.run = train(self.recipe)
        self.timeline: list[dict[str, Any]] = []
        self.inspected: set[str] = set()
        self.gradients_were_normal = False
        self.fixes = 0
        self.restart_after_fix = False
        self.fixed_since_restart = False
        self.diagnosis: str | None = None
        self._subjects: set[str] = set()
        self._credit = 0.0

    @property
    def done(self) -> bool:
        return self.diagnosis is not None or len(self.timeline) >= MAX_STEPS

    @property
    def repaired(self) -> bool:
        return self._credit > 0

    @property
    def verdict(self) -> str:
        """Whether the run is repaired, and why not."""
        if self.repaired:
            return "The run is repaired."
        if self.fixed_since_restart:
            reason = "The last fix was never run: it takes a restart."
        elif self.run is self.broken:
            reason = "No fix has changed it."
        else:
            reason = str(self.task.objection(self.broken, self.run))
        return f"The run is not repaired. {reason}"

    def take(self, action: Mapping[str, Any]) -> float:
        """A `DrillError` comes before any change of state."""
        kind = action["action_type"]
        if kind in INSPECTIONS:
            reward, message = self._inspect(kind)
        elif kind == "restart_run":
            reward, message = self._restart()
        elif kind == "mark_diagnosed":
            reward, message = self._diagnose(choice(action["diagnosis"], "diagnosis", DIAGNOSES))
        else:
            reward, message = self._fix(action)
        is_last = self.diagnosis is not None or len(self.timeline) + 1 >= MAX_STEPS
        if is_last and self.repaired and self.recipe != self.trained:
            # A repair is judged on the script that the player leaves.
            reward += self._train_again()
            message += f" The script changed after its repair, so it was run again. {self.verdict}"
        reward = round(reward, 4)
        self.timeline.append({"action_type": kind, "reward": reward, "message": message})
        return reward

    def _inspect(self, kind: str) -> tuple[float, str]:
        if kind in self.inspected:
            return REPEAT, "Inspected already. It is brought up to date after each restart."
        self.inspected.add(kind)
        if kind == "inspect_gradients":
            self.gradients_were_normal = self.run.gradient_fault is None
        if self.fixes:
            return 0.0, f"{_describe(kind, self.run)} An inspection after a fix has no reward."
        return INSPECTION, _describe(kind, self.run)

    def _fix(self, action: Mapping[str, Any]) -> tuple[float, str]:
        fix = apply_fix(self.recipe, action)
        blind = not self.inspected or (
            action["action_type"] == "fix_code" and "inspect_code" not in self.inspected
        )
        needless = fix.subject == "gradient_clipping" and self.gradients_were_normal
        costs = [
            (blind, BLIND_FIX, " That was without looking."),
            (needless, AGAINST_THE_EVIDENCE, " But the gradients were normal."),
            (fix.subject is None, FURTHER_FIX, ""),
            (fix.subject and self.fixes, FURTHER_FIX, " Each fix after the first costs."),
        ]
        if fix.subject is not None:
            self.recipe = fix.recipe
            self.fixes += 1
            self.fixed_since_restart = True
            self._subjects.add(fix.subject)
        due = [(cost, remark) for applies, cost, remark in costs if applies]
        return sum((cost for cost, _ in due), 0.0), fix.message + "".join(r for _, r in due)

    def _restart(self) -> tuple[float, str]:
        gain = self._train_again() if self.recipe != self.trained else None
        self.restart_after_fix, self.fixed_since_restart = self.fixes > 0, False
        if gain is None:
            return FUTILE_RESTART, "Nothing has changed, so the run is the same."
        accuracies = f"{self.run.accuracy:.0%}, against {self.broken.accuracy:.0%} at first"
        reward = gain + (0 if gain > 0 else FUTILE_RESTART)
        return reward, f"{self.verdict} Validation accuracy is {accuracies}."

    def _train_again(self) -> float:
        """Returns the change in credit, so that breaking and repairing again earns nothing."""
        self.run, self.trained = train(self.recipe), self.recipe
        self.fixed_since_restart = False
        repaired = self.task.objection(self.broken, self.run) is None
        # Shared out over everything that was touched, so that trying every fix does not pay.
        before, self._credit = self._credit, repaired * REPAIR / len(self._subjects)
        return self._credit - before

    def _diagnose(self, diagnosis: str) -> tuple[float, str]:
        self.diagnosis, fault = diagnosis, self.task.diagnosis
        if not self.task.accepts(diagnosis, self.broken):
            return WRONG_DIAGNOSIS, f"It was {fault}, not {diagnosis}."
        cause = "" if diagnosis == fault else f", caused by a {fault}"
        return RIGHT_DIAGNOSIS, f"Right: it was {diagnosis}{cause}."


def _describe(inspection: str, run: TrainingHistory) -> str:
    """What an inspection shows, in a sentence for the timeline."""
    if inspection == "inspect_gradients":
        return run.gradient_fault or f"The gradient is normal in all {len(run.layer_norms)} layers."
    if inspection == "inspect_data_batch":
        return f"{run.data['class_overlap_score']:.0%} of the validation set is trained on."
    if inspection == "inspect_model_modes":
        return f"{run.in_eval_mode or 'None'} of {len(run.modes)} modules trained in eval mode."
    return f"The script suppressed {len(run.errors) or 'no'} errors."
