"""A player that acts on Cockpit's diagnosis. It sees the log and observations, never the task."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from cockpit.diagnosis import Finding, diagnose
from cockpit.drills.actions import INSPECTIONS
from cockpit.drills.drill import Drill
from cockpit.drills.recipe import DrillError

Action = dict[str, Any]
Observation = Mapping[str, Any]


def play_baseline(drill: Drill) -> Iterator[dict[str, Any]]:
    """Play a drill that has been reset, and yield the result of each action.

    It inspects everything, repairs the first finding of `diagnose(drill.log)`, restarts the run and
    names the fault.

    Raises:
        DrillError: Cockpit's first finding is none of the drills' faults. The episode stays open.
    """
    for inspection in INSPECTIONS:
        result = drill.step(inspection)
        yield result
    diagnosis, fix = plan(diagnose(drill.log), result["observation"])
    yield drill.step(fix)
    yield drill.step("restart_run")
    yield drill.step("mark_diagnosed", diagnosis=diagnosis)


def plan(findings: list[Finding], observation: Observation) -> tuple[str, Action]:
    """The diagnosis and the fix that the first finding calls for."""
    code = findings[0].code if findings else None
    if code not in _PLANS:
        raise DrillError(f"the baseline has no fix: Cockpit finds {code or 'nothing'}", "no_plan")
    return _PLANS[code](observation)


def _set(target: str, value: Any) -> Action:
    return {"action_type": "modify_config", "target": target, "value": value}


def _rewrite(observation: Observation, old: str, new: str) -> tuple[str, Action]:
    for number, line in enumerate(observation["code_snippet"]["code"].splitlines(), 1):
        if old in line:
            fix = {"action_type": "fix_code", "line": number, "replacement": line.replace(old, new)}
            return "code_bug", fix
    raise DrillError(f"the baseline has no fix: the script has no {old}", "no_plan")


def _lower_the_rate(observation: Observation) -> tuple[str, Action]:
    rate = observation["current_config"]["learning_rate"]
    return "lr_too_high", _set("learning_rate", float(f"{rate / 100:.2g}"))


def _leave_eval_mode(observation: Observation) -> tuple[str, Action]:
    # The log shows the mode. Only the script shows who set it.
    if "model.eval()" in observation["code_snippet"]["code"]:
        return _rewrite(observation, "model.eval()", "model.train()")
    return "batchnorm_eval_mode", {"action_type": "fix_model_mode"}


_PLANS: dict[str, Callable[[Observation], tuple[str, Action]]] = {
    "lr_too_high": _lower_the_rate,
    "vanishing_gradients": lambda _: ("vanishing_gradients", _set("activation", "relu")),
    "data_leakage": lambda _: ("data_leakage", {"action_type": "patch_data_loader"}),
    "overfitting": lambda _: ("overfitting", _set("dropout", 0.5)),
    "eval_mode": _leave_eval_mode,
    "detached_graph": lambda seen: _rewrite(seen, ".detach().requires_grad_()", ""),
    "inplace_modification": lambda seen: _rewrite(seen, ", inplace=True", ""),
    "zero_grad_missing": lambda seen: _rewrite(
        seen, "loss.backward()", "optimizer.zero_grad()\nloss.backward()"
    ),
    "scheduler_misconfigured": lambda _: ("scheduler_misconfigured", _set("scheduler_gamma", 0.95)),
}
