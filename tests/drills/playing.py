"""Shorthands for playing a drill."""

from cockpit.drills import Drill

INSPECTIONS = ("inspect_gradients", "inspect_data_batch", "inspect_model_modes", "inspect_code")
FAULTS = {
    "task_001": "lr_too_high",
    "task_002": "vanishing_gradients",
    "task_003": "data_leakage",
    "task_004": "overfitting",
    "task_005": "batchnorm_eval_mode",
    "task_006": "code_bug",
    "task_007": "scheduler_misconfigured",
}
# The seeds at which task_006 has each of its bugs.
EVAL_MODE, DETACHED, IN_PLACE, NO_ZERO_GRAD = range(4)


def started(task_id, seed=0):
    drill = Drill()
    drill.reset(task_id, seed)
    return drill


def inspected(task_id, seed=0):
    """The drill after all four inspections, and its observation."""
    drill = started(task_id, seed)
    return drill, [drill.step(inspection) for inspection in INSPECTIONS][-1]["observation"]


def setting(target, value):
    return {"action_type": "modify_config", "target": target, "value": value}


def line_of(code, text):
    (number,) = (n for n, line in enumerate(code.splitlines(), 1) if text in line)
    return number
