"""Diagnosis on two ranks, SyncBatchNorm, and a rank that stalls."""

import pytest

from tests.distributed import faults
from tests.distributed.test_two_ranks import assert_same, joined

pytestmark = pytest.mark.slow


@pytest.fixture
def job(forked):
    return forked("faults")


def places(seen):
    return [(finding["code"], finding["where"]) for finding in seen["findings"]]


@pytest.mark.parametrize("code", faults.OF_THE_PROGRAM)
def test_a_sharded_model_gets_the_findings_of_one_process(job, code):
    seen, expected = job[f"fault {code}"][0], faults.OF_THE_PROGRAM[code].run([0, 1])
    assert [found for found, _ in places(seen)] == [code] * bool(code)
    assert places(seen) == places(expected)
    assert not any("unobserved" in found for found in seen["observations"].values())


def test_an_inspection_has_the_norms_of_the_whole_tensors(job):
    seen = job["fault None"][0]["observations"]
    expected = faults.OF_THE_PROGRAM[None].run([0, 1])["observations"]
    for step in range(3):
        for key in ("gradient_norms", "weight_norms"):
            assert_same(seen[step][key], expected[step][key], key)
        assert seen[step]["update"] == expected[step]["update"]
    assert seen[0]["tensors"] == expected[0]["tensors"]


@pytest.mark.parametrize("name", faults.OF_A_RANK)
def test_a_finding_names_the_ranks_unless_all_have_the_fault(job, name):
    _, code, ranks, where = faults.OF_A_RANK[name]
    for findings in (job[name][0]["findings"], job[name][0]["announced"]):
        (finding,) = (finding for finding in findings if finding["code"] == code)
        assert (finding["evidence"].get("ranks"), finding["where"]) == (ranks, where)
        assert finding["message"].startswith(f"On rank {ranks[0]}: " if ranks else "The ")


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_sync_batch_norm_logs_what_batch_norm_does_on_the_joined_batch(job, wrapper):
    seen = job[f"SyncBatchNorm under {wrapper}"][0]
    expected = faults.normalised(lambda model: model, joined)
    assert {"alpha", "norm_test", "mean_gsnr", "hist_1d"} <= seen["steps"][0].keys()
    for step, values in expected["steps"].items():
        del values["batch_sharpness"]
        assert_same({**seen["steps"][step], "time": 0}, {**values, "time": 0}, f"step {step}")
        assert seen["notes"][step]["norm_test"] == {"method": ["coupled"]}
        assert "second derivative" in seen["notes"][step]["batch_sharpness"]["skipped"]


def test_a_stalled_rank_is_waited_for_only_as_long_as_its_group_allows(job):
    seen = job["stalled"][0]
    (warning,) = seen["warnings"]
    assert "connection to the other ranks is lost" in warning
    assert seen["notes"] == {step: {"mini_batch_loss": {"method": ["partial"]}} for step in (1, 2)}
