"""What a player may know of an episode, as strict JSON data."""

import hashlib
import math
from dataclasses import asdict
from typing import Any

from cockpit.diagnosis import diagnose
from cockpit.drills.actions import FIELDS, INSPECTIONS
from cockpit.drills.episode import MAX_STEPS, Episode
from cockpit.drills.script import script


def observe(episode: Episode) -> dict[str, Any]:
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
    return dict(_strict(observation))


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
        "diagnosis_correct": episode.diagnosis == episode.task.diagnosis,
        "fix_helped": episode.repaired,
        "accuracy_before": episode.broken.accuracy,
        "accuracy_after": episode.run.accuracy,
        "findings": [finding.as_dict() for finding in diagnose(episode.broken.log)],
    }


def _strict(value: Any) -> Any:
    """A copy with None for NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
