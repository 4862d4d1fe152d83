"""Under FSDP2, two and four gloo ranks against one process on the joined batch."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests import reference
from tests.distributed import training as t
from tests.distributed.sharded_cases import EXACT, OTHERS, first_order
from tests.distributed.test_two_ranks import assert_same

pytestmark = pytest.mark.slow
EXACT_CASES = [(size, name) for size, cases in EXACT.items() for name in cases]


@pytest.fixture
def job(forked):
    return forked("sharded")


def methods(notes):
    return {key: note.get("method", "skipped") for key, note in notes.items()}


@pytest.mark.parametrize(("size", "name"), EXACT_CASES)
def test_the_ranks_log_what_one_process_logs(job, size, name):
    seen, expected = job[size, name][0], EXACT[size][name].in_one_process(size)
    assert {"alpha", "norm_test", "mean_gsnr", "hist_1d"} <= seen["steps"][0].keys()
    for step, values in expected["steps"].items():
        assert_same({**seen["steps"][step], "time": 0}, {**values, "time": 0}, f"step {step}")
        assert methods(seen["notes"][step]) == methods(expected["notes"][step])
    assert_same(seen["vitals"], expected["vitals"], "vitals")
    assert seen["parameters"] == expected["parameters"]
    assert all(other["steps"] == seen["steps"] for other in job[size, name])


@pytest.mark.parametrize(("size", "name"), [*EXACT_CASES, *((2, name) for name in OTHERS)])
def test_training_is_bit_for_bit_as_without_cockpit(job, size, name):
    assert [seen["identical"] for seen in job[size, name]] == [True] * size


@pytest.mark.parametrize(("size", "name"), [(2, "tied"), (4, "too large")])
def test_tied_weights_match_brute_force(job, size, name):
    case, seen = EXACT[size][name], job[size, name][0]
    model, parts = t.seeded(case.make), [case.batches(0, rank)[0] for rank in range(size)]
    x, y = (torch.cat([part[column] for part in parts]) for column in range(2))
    losses = F.cross_entropy(model(x), y, reduction="none").mean(1)
    parameters = list(model.parameters())
    gn, sizes = reference.sample_gradients(losses, parameters), [p.numel() for p in parameters]
    expected = reference.first_order(gn, losses.mean().item(), sizes, 0.05)
    assert {"norm_test", "inner_product_test", "mean_gsnr"} <= expected.keys()
    for key, value in expected.items():
        assert_same(seen["steps"][0][key], value, key)
    assert set(seen["engines"].values()) == {"layers"}


def test_what_the_default_budget_affords_is_right(job):
    seen = job[2, "defaults"][0]
    options = {"options": {}, "quantities": first_order}
    expected = replace(OTHERS["defaults"], **options).in_one_process(2)
    assert any("grad_norm" in values for values in seen["steps"].values())
    for step, values in seen["steps"].items():
        for key in (values.keys() & expected["steps"][step]) - {"time", "noise_scale"}:
            assert_same(values[key], expected["steps"][step][key], f"{key} at {step}")
    assert_same(seen["vitals"], expected["vitals"], "vitals")
    assert seen["warnings"] == []


def test_a_replay_draws_the_ranks_own_dropout_masks(job):
    seen = job[2, "dropout"][0]
    assert {"norm_test", "batch_sharpness"} <= seen["steps"][1].keys() - seen["notes"][1].keys()


@pytest.mark.parametrize("name", ["bfloat16", "bfloat16, too large"])
def test_mixed_precision_is_as_close_as_bfloat16_is(job, name):
    seen, expected = job[2, name][0], OTHERS[name].in_one_process(2)["steps"][0]
    for key in ("norm_test", "inner_product_test", "cabs", "batch_sharpness"):
        assert seen["steps"][0][key] == pytest.approx(expected[key], rel=0.03)
    assert seen["notes"][0]["batch_sharpness"] == {"method": ["estimate"]}


def test_a_loss_that_reads_the_shards_keeps_only_the_norms(job):
    seen = job[2, "penalty"][0]
    assert seen["steps"][0].keys() == {"grad_norm"}
    assert "reads the shards" in seen["notes"][0]["norm_test"]["skipped"]


def test_a_failure_on_one_rank_costs_no_other_quantity(job):
    seen = job[2, "failing"][0]
    for rank in range(2):
        assert seen["notes"][rank]["flaky"] == {
            "skipped": f"on rank {rank}: ValueError: out of luck"
        }
    assert seen["steps"][2]["flaky"] > 0
    assert all("norm_test" in values for values in seen["steps"].values())
    assert "works_on_shards" in seen["notes"][0]["params"]["skipped"]


def test_a_replay_that_ends_halfway_on_one_rank_is_skipped_on_all(job):
    for seen in job[2, "unrepeatable"]:
        assert seen["notes"][1]["norm_test"]["skipped"].startswith("on rank 1: the model uses")
        assert seen["steps"][1].keys() == {"grad_norm"}
