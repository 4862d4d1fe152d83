"""The actions, the observation and the rewards, through the Python class."""

import json
import math
import random

import pytest

from cockpit.drills import Drill, DrillError
from tests.drills.playing import FAULTS, INSPECTIONS, inspected, setting, started

pytestmark = pytest.mark.usefixtures("remembered_runs")

GOOD_RATE = setting("learning_rate", 0.01)


def rewards(drill, *actions):
    return [drill.step(action)["reward"] for action in actions]


def test_the_first_observation_has_the_curves_and_no_evidence():
    result = Drill().reset("task_003", 0)
    seen = result.pop("observation")
    assert result == {"reward": None, "done": False}
    for name in ("training_loss_history", "val_loss_history", "val_accuracy_history"):
        assert len(seen[name]) == 20
    assert set(seen["available_actions"]) == {
        *INSPECTIONS,
        *("modify_config", "patch_data_loader", "fix_model_mode", "fix_code", "add_callback"),
        *("replace_optimizer", "restart_run", "mark_diagnosed"),
    }
    flags = (
        *("gradients_inspected", "gradients_were_normal", "data_inspected"),
        *("model_modes_inspected", "code_inspected", "fix_action_taken", "restart_after_fix"),
        "diagnosis_submitted",
    )
    expected = {"step_count": 0, "actions_taken": [], **dict.fromkeys(flags, False)}
    assert expected.items() <= seen["episode_state"].items()
    for name in ("gradient_stats", "data_batch_stats", "model_mode_info", "code_snippet"):
        assert not seen[name]


@pytest.mark.parametrize(
    ("action", "field", "flag"),
    [
        ("inspect_gradients", "gradient_stats", "gradients_inspected"),
        ("inspect_data_batch", "data_batch_stats", "data_inspected"),
        ("inspect_model_modes", "model_mode_info", "model_modes_inspected"),
        ("inspect_code", "code_snippet", "code_inspected"),
    ],
)
def test_an_inspection_reveals_its_own_evidence_only(action, field, flag):
    seen = started("task_001").step({"action_type": action})["observation"]
    fields = ("gradient_stats", "data_batch_stats", "model_mode_info", "code_snippet")
    assert [name for name in fields if seen[name]] == [field]
    assert [name for name, value in seen["episode_state"].items() if value is True] == [flag]


def test_the_best_episode_earns_one():
    drill, _ = inspected("task_001")
    assert rewards(drill, GOOD_RATE, "restart_run") == [0, 0.4]
    result = drill.step("mark_diagnosed", diagnosis="lr_too_high")
    seen = result["observation"]
    assert (result["reward"], result["done"], seen["available_actions"]) == (0.4, True, [])
    assert seen["episode_state"]["total_reward"] == 1
    assert seen["episode_state"]["restart_after_fix"]
    assert not any(layer["is_exploding"] for layer in seen["gradient_stats"])
    assert seen["summary"]["accuracy_after"] == seen["val_accuracy_history"][-1] > 0.85


def test_a_blind_fix_costs_and_a_late_look_earns_nothing():
    assert rewards(started("task_001"), GOOD_RATE, "inspect_gradients") == [-0.1, 0]


def test_clipping_gradients_that_were_seen_to_be_normal_costs():
    assert rewards(started("task_003"), "inspect_gradients", "add_callback") == [0.05, -0.1]
    assert rewards(started("task_001"), "inspect_gradients", "add_callback") == [0.05, 0]


def test_the_right_kind_of_fix_earns_nothing_unless_the_run_is_better():
    drill, seen = inspected("task_001")
    drill.step(setting("learning_rate", 1e-8))
    result = drill.step("restart_run")
    assert result["reward"] < 0
    assert result["observation"]["training_loss_history"] != seen["training_loss_history"]


def test_a_fix_does_not_count_before_the_restart():
    drill, before = inspected("task_001")
    drill.step(GOOD_RATE)
    seen = drill.step("mark_diagnosed", diagnosis="overfitting")["observation"]
    assert seen["val_loss_history"] == before["val_loss_history"]
    assert (seen["summary"]["fix_helped"], seen["summary"]["diagnosis_correct"]) == (False, False)
    assert "never run" in seen["summary"]["fix_verdict"]
    assert seen["episode_state"]["total_reward"] == pytest.approx(0.2 - 0.4)


def test_a_run_that_was_left_alone_says_so():
    seen = started("task_001").step("mark_diagnosed", diagnosis="lr_too_high")["observation"]
    assert seen["summary"]["fix_verdict"] == "The run is not repaired. No fix has changed it."


@pytest.mark.parametrize("rate", [1, 0.01])
def test_a_loss_above_that_of_guessing_is_no_repair_however_far_it_fell(rate):
    drill, _ = inspected("task_001")
    drill.step(setting("learning_rate", rate))
    result = drill.step("restart_run")
    seen = result["observation"]
    assert seen["val_accuracy_history"][-1] > 0.8
    assert (seen["val_loss_history"][-1] < math.log(10)) == (result["reward"] > 0) == (rate < 1)
    assert ("guessing gives 2.3" in seen["timeline"][-1]["message"]) == (rate == 1)


@pytest.mark.parametrize("ending", ["diagnosis", "last action"])
@pytest.mark.parametrize(("rate", "is_sound"), [(1, False), (0.02, True)])
def test_a_change_after_the_repair_is_run_before_the_verdict(ending, rate, is_sound):
    drill, _ = inspected("task_001")
    paid = sum(rewards(drill, GOOD_RATE, "restart_run", setting("learning_rate", rate)))
    if ending == "diagnosis":
        result, usual = drill.step("mark_diagnosed", diagnosis="lr_too_high"), 0.4
    else:
        result, usual = [drill.step("inspect_code") for _ in range(23)][-1], -0.02
    seen = result["observation"]
    assert paid == pytest.approx(0.35) and seen["summary"]["fix_helped"] == is_sound
    assert result["reward"] == pytest.approx(usual - 0.4 * (not is_sound))
    assert seen["learning_rate_history"][0] == rate


@pytest.mark.parametrize("action", [*INSPECTIONS, GOOD_RATE, "patch_data_loader", "restart_run"])
def test_repeating_an_action_costs(action):
    drill, _ = inspected("task_001")
    rewards(drill, GOOD_RATE, "restart_run")
    assert max(rewards(drill, action, action, action)) < 0


def test_breaking_and_repairing_again_is_a_loss():
    drill, seen = inspected("task_001")
    broken = setting("learning_rate", seen["current_config"]["learning_rate"])
    rewards(drill, GOOD_RATE, "restart_run")
    assert sum(rewards(drill, broken, "restart_run", GOOD_RATE, "restart_run")) < 0


def test_no_play_earns_more_than_its_looks_and_one_repair():
    moves = [*INSPECTIONS, GOOD_RATE, setting("learning_rate", 1e-8), "fix_model_mode"]
    moves += ["restart_run"] * 3
    for seed in range(50):
        drill, total = started("task_001"), 0
        for move in random.Random(seed).choices(moves, k=30):
            total += drill.step(move)["reward"]
            assert total <= 0.6 + 1e-9


def test_trying_every_fix_pays_less_than_none():
    drill, _ = inspected("task_001")
    everything = (GOOD_RATE, "patch_data_loader", "fix_model_mode", "add_callback", "restart_run")
    assert sum(rewards(drill, *everything)) < 0


def test_an_episode_ends_after_thirty_actions():
    drill = started("task_001")
    assert [drill.step("inspect_code")["done"] for _ in range(30)] == [False] * 29 + [True]
    with pytest.raises(DrillError, match="is over") as refusal:
        drill.step("inspect_code")
    assert refusal.value.code == "out_of_order"


def test_a_step_needs_a_reset():
    with pytest.raises(DrillError, match="no episode yet"):
        Drill().step("inspect_code")


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ({}, "action_type must be one of"),
        (["inspect_code"], "is a mapping"),
        ({"action_type": ["inspect_code"]}, "action_type must be one of"),
        ({"action_type": "inspect_code", "line": 3}, "takes no fields"),
        ({"action_type": "modify_config", "target": "dropout"}, "needs value"),
        (setting("__class__", 1), "target must be one of"),
        *(
            (setting("learning_rate", value), "learning_rate must be a number from")
            for value in (0, -1, math.nan, math.inf, True, "0.1", [0.1], 1e300)
        ),
        (setting("hidden_dim", 10**5000), "a huge number"),
        (setting("hidden_dim", [10**5000]), "a huge number"),
        (setting("num_layers", 2.5), "whole number"),
        (setting("batch_norm", 1), "true or false"),
        ({"action_type": "fix_code", "line": 0, "replacement": ""}, "line must be"),
        ({"action_type": "fix_code", "line": 999, "replacement": ""}, "line must be"),
        ({"action_type": "fix_code", "line": 1, "replacement": 5}, "must be text"),
        ({"action_type": "fix_code", "line": 1, "replacement": "#" * 2001}, "at most 2000"),
        ({"action_type": "add_callback", "value": "print"}, "value must be one of"),
        ({"action_type": "replace_optimizer", "value": "lbfgs"}, "value must be one of"),
        ({"action_type": "mark_diagnosed", "diagnosis": "gremlins"}, "diagnosis must be one of"),
    ],
)
def test_a_bad_action_names_its_cause_and_changes_nothing(action, cause):
    drill = started("task_001")
    with pytest.raises(DrillError, match=cause) as refusal:
        drill.step(action)
    assert len(str(refusal.value)) < 400
    assert drill.step("inspect_code") == started("task_001").step("inspect_code")


@pytest.mark.parametrize(
    "arguments", [("task_008", 0), (None, 0), *(("task_001", s) for s in (-1, 2**32, 0.5, "1"))]
)
def test_a_bad_reset_keeps_the_episode(arguments):
    drill, _ = inspected("task_001")
    with pytest.raises(DrillError, match="must be"):
        drill.reset(*arguments)
    assert drill.step("inspect_code")["observation"]["episode_state"]["step_count"] == 5


def test_null_fields_count_as_left_out():
    action = {"action_type": "inspect_code", "target": None, "line": None}
    assert started("task_001").step(action)["reward"] == 0.05


def test_changing_an_observation_does_not_reach_the_episode():
    drill, seen = inspected("task_001")
    expected = list(seen["val_accuracy_history"])
    seen["val_accuracy_history"].clear()
    seen["timeline"][0]["reward"] = 100
    seen = drill.step("inspect_code")["observation"]
    assert seen["val_accuracy_history"] == expected
    assert seen["episode_state"]["total_reward"] == 0.18


@pytest.mark.sampled(3)
@pytest.mark.parametrize("task_id", FAULTS)
def test_an_observation_is_strict_json_that_names_neither_task_nor_fault(task_id):
    _, seen = inspected(task_id)
    text = json.dumps(seen, allow_nan=False).lower()
    assert not [word for word in ("task", "leaked", "bug", *FAULTS.values()) if word in text]


def test_the_mystery_task_is_one_of_the_seven():
    mystery = Drill()
    first = mystery.reset("random", 0)
    summary = mystery.step("mark_diagnosed", diagnosis="code_bug")["observation"]["summary"]
    assert first == Drill().reset(summary["task_id"], 0)
