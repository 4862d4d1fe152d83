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
        "missing": any(layer["is_missing"] for layer in layers),
        "overlap": seen["data_batch_stats"]["class_overlap_score"] > 0.5,
        "eval": "eval" in seen["model_mode_info"].values(),
        "errors": seen["code_snippet"]["suppressed_errors"] > 0,
        "collapse": rates[3] < rates[0] / 100,
    }
    return {name for name, is_there in found.items() if is_there}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("task_id", "seed", "expected"),
    [
        ("task_001", 0, {"exploding"}),
        ("task_002", 0, {"vanishing"}),
        ("task_003", 0, {"overlap"}),
        ("task_004", 0, set()),
        ("task_005", 0, {"eval"}),
        ("task_006", EVAL_MODE, {"eval"}),
        ("task_006", DETACHED, {"missing"}),
        ("task_006", IN_PLACE, {"missing", "errors"}),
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


def restarted(task_id, seed, *fixes):
    """The restart's entry in the timeline."""
    drill, seen = inspected(task_id, seed)
    for fix in fixes:
        if isinstance(fix, tuple):
            line = line_of(seen["code_snippet"]["code"], fix[0])
            fix = {"action_type": "fix_code", "line": line, "replacement": fix[1]}
        drill.step(fix)
    return drill.step("restart_run")["observation"]["timeline"][-1]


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
    assert restarted(task_id, seed, fix)["reward"] == 0.4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task_id", "seed", "fix", "reason"),
    [
        ("task_001", 0, "add_callback", "guessing gives"),
        ("task_001", 0, setting("learning_rate", 1e-8), "The validation loss is"),
        ("task_002", 0, setting("learning_rate", 0.1), "vanishes"),
        ("task_003", 0, setting("dropout", 0.2), "is trained on"),
        ("task_004", 0, setting("weight_decay", 10), "validation loss"),
        ("task_004", 0, setting("learning_rate", 0.0049), "must gain 5 points"),
        ("task_005", 0, "replace_optimizer", "in eval mode"),
        ("task_006", EVAL_MODE, ("model.eval()", "model.eval()\nmodel.eval()"), "in eval mode"),
        ("task_006", DETACHED, "replace_optimizer", "never arrives"),
        ("task_006", IN_PLACE, "replace_optimizer", "suppresses 200 errors"),
        (
            "task_006",
            NO_ZERO_GRAD,
            ("model.train()", "model.train()\noptimizer.zero_grad()"),
            "carried over",
        ),
        ("task_007", 0, setting("learning_rate", 0.05), "rate falls"),
    ],
)
def test_a_fix_that_leaves_the_fault_or_ruins_the_run_is_told_why(task_id, seed, fix, reason):
    entry = restarted(task_id, seed, fix)
    assert entry["reward"] < 0 and "not repaired" in entry["message"] and reason in entry["message"]


def test_the_models_mode_is_no_cure_for_a_loop_that_sets_it():
    assert restarted("task_006", EVAL_MODE, "fix_model_mode")["reward"] < 0


def test_trading_one_fault_for_another_is_no_repair():
    fixes = setting("learning_rate", 0.001), ("optimizer.zero_grad", "")
    entry = restarted("task_001", 0, *fixes)
    assert entry["reward"] < 0 and "carried over" in entry["message"]


@pytest.mark.parametrize("bug", [EVAL_MODE, DETACHED, IN_PLACE, NO_ZERO_GRAD])
def test_eval_mode_is_a_right_answer_where_the_bug_causes_it(bug):
    result = inspected("task_006", bug)[0].step("mark_diagnosed", diagnosis="batchnorm_eval_mode")
    seen = result["observation"]
    assert seen["summary"]["diagnosis_correct"] == (result["reward"] > 0) == (bug == EVAL_MODE)
    assert "code_bug" in seen["timeline"][-1]["message"]


def test_gradients_that_never_arrive_are_not_called_normal():
    _, seen = inspected("task_006", DETACHED)
    assert seen["timeline"][0]["message"] == "The gradient never arrives in 4 of 4 layers."
    assert not seen["episode_state"]["gradients_were_normal"]


@pytest.mark.parametrize(("task_id", "fault"), FAULTS.items())
def test_each_task_has_its_diagnosis(task_id, fault):
    assert inspected(task_id)[0].step("mark_diagnosed", diagnosis=fault)["reward"] == 0.4
