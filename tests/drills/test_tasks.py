"""Each task has its fault, and yields to the fixes that a person would try."""

import pytest

from cockpit.drills import Drill
from tests.drills.playing import (
    DETACHED,
    EVAL_MODE,
    FAULTS,
    IN_PLACE,
    NO_ZERO_GRAD,
    inspected,
    line_of,
    setting,
)

pytestmark = pytest.mark.usefixtures("remembered_runs")


def signs(seen):
    layers, rates = seen["gradient_stats"], seen["learning_rate_history"]
    found = {
        "exploding": any(layer["is_exploding"] for layer in layers),
        "vanishing": any(layer["is_vanishing"] for layer in layers),
        "overlap": seen["data_batch_stats"]["class_overlap_score"] > 0.5,
        "eval": "eval" in seen["model_mode_info"].values(),
        "errors": seen["code_snippet"]["suppressed_errors"] > 0,
        "collapse": rates[3] < rates[0] / 100,
    }
    return {name for name, is_there in found.items() if is_there}


@pytest.mark.parametrize(
    ("task_id", "seed", "expected"),
    [
        ("task_001", 0, {"exploding"}),
        ("task_002", 0, {"vanishing"}),
        ("task_003", 0, {"overlap"}),
        ("task_004", 0, set()),
        ("task_005", 0, {"eval"}),
        ("task_006", EVAL_MODE, {"eval"}),
        ("task_006", DETACHED, {"vanishing"}),
        ("task_006", IN_PLACE, {"vanishing", "errors"}),
        ("task_006", NO_ZERO_GRAD, {"exploding"}),
        ("task_007", 0, {"collapse"}),
    ],
)
def test_a_task_shows_its_own_signs(task_id, seed, expected):
    assert signs(inspected(task_id, seed)[1]) == expected


def test_the_overfitted_run_memorises_while_its_validation_loss_rises():
    _, seen = inspected("task_004")
    assert seen["training_loss_history"][-1] < 0.2
    assert seen["val_loss_history"][-1] > 1.25 * min(seen["val_loss_history"])


def test_another_seed_is_another_run():
    one, other = (Drill().reset("task_003", seed)["observation"] for seed in (0, 1))
    assert one["run_id"] != other["run_id"]
    assert one["val_loss_history"] != other["val_loss_history"]


def restart_reward(task_id, fix, seed=0):
    drill, seen = inspected(task_id, seed)
    if isinstance(fix, tuple):
        line = line_of(seen["code_snippet"]["code"], fix[0])
        fix = {"action_type": "fix_code", "line": line, "replacement": fix[1]}
    drill.step(fix)
    return drill.step("restart_run")["reward"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task_id", "seed", "fix"),
    [
        ("task_001", 0, setting("learning_rate", 0.001)),
        ("task_002", 0, setting("activation", "tanh")),
        ("task_003", 0, "patch_data_loader"),
        ("task_004", 0, setting("weight_decay", 0.01)),
        ("task_004", 0, {"action_type": "add_callback", "value": "early_stopping"}),
        ("task_005", 0, "fix_model_mode"),
        ("task_006", EVAL_MODE, ("model.eval()", "")),
        ("task_006", DETACHED, ("detach", "loss = F.cross_entropy(output, batch_y)")),
        ("task_006", IN_PLACE, ("inplace", "nn.Dropout(dropout, inplace=False),")),
        ("task_006", NO_ZERO_GRAD, ("optimizer.step", "optimizer.step()\nmodel.zero_grad()")),
        ("task_007", 0, setting("scheduler_step_size", 10)),
    ],
)
def test_a_natural_fix_repairs_the_run(task_id, seed, fix):
    assert restart_reward(task_id, fix, seed) == 0.4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task_id", "seed", "fix"),
    [
        ("task_002", 0, setting("learning_rate", 0.1)),
        ("task_003", 0, setting("dropout", 0.2)),
        ("task_004", 0, setting("weight_decay", 10)),
        ("task_005", 0, "replace_optimizer"),
        ("task_006", EVAL_MODE, "fix_model_mode"),
        ("task_006", NO_ZERO_GRAD, ("model.train()", "model.train()\noptimizer.zero_grad()")),
        ("task_007", 0, setting("learning_rate", 0.05)),
    ],
)
def test_a_fix_that_leaves_the_fault_or_ruins_the_run_earns_nothing(task_id, seed, fix):
    assert restart_reward(task_id, fix, seed) < 0


@pytest.mark.parametrize(("task_id", "fault"), FAULTS.items())
def test_each_task_has_its_diagnosis(task_id, fault):
    assert inspected(task_id)[0].step("mark_diagnosed", diagnosis=fault)["reward"] == 0.4
