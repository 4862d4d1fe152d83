"""The drills as a Python class, and what it lets a player know of an episode."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import msgspec

from cockpit.diagnosis import diagnose
from cockpit.drills.actions import FIELDS, INSPECTIONS, complete
from cockpit.drills.episode import MAX_STEPS, Episode
from cockpit.drills.recipe import DrillError, Number, choice, quoted
from cockpit.drills.script import script
from cockpit.drills.tasks import TASKS
from cockpit.log import Log

SEEDS = Number(0, 2**32 - 1, whole=True)


class Drill:
    """A broken training run to inspect, repair and diagnose.

    `reset` and `step` return `{"observation": ..., "reward": ..., "done": ...}`, as plain data.
    The reward of a reset is None. Either raises `DrillError` for a bad request, and then the
    episode is as it was.

    Example:
        drill = Drill()
        drill.reset("task_001", seed=3)
        drill.step({"action_type": "inspect_gradients"})
        drill.step("modify_config", target="learning_rate", value=0.02)
        drill.step("restart_run")
        result = drill.step("mark_diagnosed", diagnosis="lr_too_high")
    """

    def __init__(self) -> None:
        self._episode: Episode | None = None

    def reset(self, task_id: str = "random", seed: int = 0) -> dict[str, Any]:
        """Train a task's broken run. With "random" the seed picks the task, and does not tell."""
        task_id = choice(task_id, "task_id", (*TASKS, "random"))
        seed = SEEDS.checked(seed, "seed")
        if task_id == "random":
            task_id = list(TASKS)[hashlib.sha256(b"%d" % seed).digest()[0] % len(TASKS)]
        self._episode = Episode(task_id, seed)
        return self._result(None)

    def step(self, action: Mapping[str, Any] | str = "", /, **fields: Any) -> dict[str, Any]:
        """Take an action, given as the protocol's mapping or as its type and fields."""
        episode = self._started()
        if episode.done:
            raise DrillError("the episode is over; reset starts another", "out_of_order")
        if isinstance(action, str):
            action = {"action_type": action or None}
        if not isinstance(action, Mapping):
            raise DrillError(f"an action is a mapping with an action_type; got {quoted(action)}")
        return self._result(episode.take(complete({**action, **fields})))

    @property
    def log(self) -> Log:
        """Cockpit's log of the latest run. It does not name the task."""
        return self._started().run.log

    def _started(self) -> Episode:
        if self._episode is None:
            raise DrillError("there is no episode yet; reset starts one", "out_of_order")
        return self._episode

    def _result(self, reward: float | None) -> dict[str, Any]:
        episode = self._started()
        return {"observation": _observe(episode), "reward": reward, "done": episode.done}


def _observe(episode: Episode) -> dict[str, Any]:
    run, inspected = episode.run, episode.inspected
    gradients, code = "inspect_gradients" in inspected, "inspect_code" in inspected
    # Of the curve, which is in view anyway, so that the name tells nothing more.
    digest = hashlib.sha256(repr(episode.broken.training_loss).encode()).hexdigest()
    observation = {
        "run_id": f"run-{digest[:8]}",
        "training_loss_history": run.training_loss,
        "val_loss_history": run.validation_loss,
        "val_accuracy_history": run.validation_accuracy,
        "available_actions": [] if episode.done else list(FIELDS),
        "episode_state": _state(episode),
        "gradient_stats": run.gradient_stats() if gradients else [],
        "learning_rate_history": run.learning_rate if gradients else [],
        "data_batch_stats": run.data if "inspect_data_batch" in inspected else None,
        "model_mode_info": run.modes if "inspect_model_modes" in inspected else None,
        "code_snippet": _code(episode) if code else None,
        "current_config": asdict(episode.recipe.config) if code else None,
        "timeline": episode.timeline,
        "summary": _summary(episode) if episode.done else None,
    }
    # A copy, with None for NaN and infinity, which JSON lacks.
    return msgspec.json.decode(msgspec.json.encode(observation))


def _state(episode: Episode) -> dict[str, Any]:
    return {
        "step_count": len(episode.timeline),
        "max_steps": MAX_STEPS,
        "actions_taken": [entry["action_type"] for entry in episode.timeline],
        **{flag: kind in episode.inspected for kind, flag in INSPECTIONS.items()},
        "gradients_were_normal": episode.gradients_were_normal,
        "fix_action_taken": episode.fixes > 0,
        "restart_after_fix": episode.restart_after_fix,
        "restart_needed": episode.fixed_since_restart,
        "diagnosis_submitted": episode.diagnosis is not None,
        "total_reward": round(sum(entry["reward"] for entry in episode.timeline), 4),
    }


def _code(episode: Episode) -> dict[str, Any]:
    errors = episode.run.errors
    return {
        "code": script(episode.recipe),
        "suppressed_errors": len(errors),
        "first_error": errors[0] if errors else None,
    }


def _summary(episode: Episode) -> dict[str, Any]:
    return {
        "task_id": episode.task_id,
        "seed": episode.recipe.seed,
        "fault": episode.task.diagnosis,
        "explanation": episode.explanation,
        "diagnosis": episode.diagnosis,
        "diagnosis_correct": episode.task.accepts(episode.diagnosis, episode.broken),
        "fix_helped": episode.repaired,
        "fix_verdict": episode.verdict,
        "accuracy_before": episode.broken.accuracy,
        "accuracy_after": episode.run.accuracy,
        "findings": [finding.as_dict() for finding in diagnose(episode.broken.log)],
    }
