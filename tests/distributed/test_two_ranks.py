"""One job of two gloo processes on loopback runs every scenario, and the tests read its logs."""

import json
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cockpit import Cockpit, diagnose, read_log
from tests import reference
from tests.data.panels import empty_instruments, is_drawn
from tests.distributed import training as t
from tests.distributed.torchrun import torchrun


class Job:
    def __init__(self, folder):
        self.folder = folder

    def log(self, scenario):
        return read_log(self.folder / scenario)

    def seen(self, scenario, rank):
        return torch.load(self.folder / f"{scenario}.{rank}.pt")


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    torchrun("-m", "tests.distributed.job", folder)
    return Job(folder)


def one_process(micro_batches, make=t.cnn, loss_of=t.cross_entropy):
    model = t.seeded(make)
    optimizer = t.adam(model)
    cockpit = Cockpit(model, None, 1, quantities=t.every_quantity(), optimizer=optimizer)
    t.train(model, optimizer, cockpit, micro_batches, loss_of)
    cockpit.close()
    return cockpit.history


def joined(step):
    return [t.joined_batch(step, t.EQUAL)]


def assert_same(value, expected, what):
    if isinstance(expected, dict):
        assert value.keys() == expected.keys(), what
        for key in expected:
            assert_same(value[key], expected[key], f"{what} {key}")
    elif isinstance(expected, list) and expected and isinstance(expected[0], list):
        for part, expected_part in zip(value, expected, strict=True):
            assert_same(part, expected_part, what)
    else:
        floor = 1e-14 + 1e-9 * np.abs(np.nan_to_num(expected, posinf=0)).max()
        np.testing.assert_allclose(value, expected, rtol=1e-6, atol=floor, err_msg=what)


def assert_same_vitals(log, expected):
    assert log.vitals.keys() == expected.vitals.keys()
    assert_same(log.vitals, expected.vitals, "vitals")


def assert_same_logs(log, expected):
    assert_same_vitals(log, expected)
    assert log.meta["parameters"] == expected.meta["parameters"]
    assert log.steps.keys() == expected.steps.keys()
    assert {"alpha", "trace", "max_ev", "hist_1d", "param_0_hist_2d"} <= log.steps[1].keys()
    for step, values in expected.steps.items():
        assert_same({**log.steps[step], "time": 0}, {**values, "time": 0}, f"step {step}")
        # A compiled graph does not show that it has no attention.
        assert log.notes[step].keys() - {"attention_logits"} == expected.notes[step].keys()
        for key, note in expected.notes[step].items():
            assert log.notes[step][key].get("method") == note.get("method")


@pytest.mark.parametrize(
    ("scenario", "options"),
    [
        ("equal", {}),
        ("accumulated", {}),
        ("static", {}),
        ("compiled_inside", {}),
        ("compiled_outside", {}),
        ("penalised", {"loss_of": t.penalised}),
        ("unused", {"make": t.Tagger}),
    ],
)
def test_two_ranks_log_what_one_process_logs_on_the_joined_batch(job, scenario, options):
    assert_same_logs(job.log(scenario), one_process(joined, **options))
    assert job.seen(scenario, 0)["identical"]
    assert job.seen(scenario, 1)["identical"]


def test_unequal_batches_log_the_mean_of_the_ranks_losses(job):
    expected = one_process(lambda step: [t.batch(step, rank, t.UNEQUAL) for rank in range(2)])
    assert_same_logs(job.log("unequal"), expected)


def test_batch_norm_couples_the_samples_of_each_rank(job):
    expected = one_process(lambda s: [t.batch(s, rank, t.EQUAL) for rank in range(2)], t.normalised)
    assert_same_logs(job.log("normalised"), expected)
    assert job.log("normalised").notes[0]["norm_test"] == {"method": ["coupled"]}
    assert job.seen("normalised", 1)["identical"]


def test_unequal_batches_match_brute_force(job):
    model, (x, y, _) = t.seeded(t.cnn), t.joined_batch(0, t.UNEQUAL)
    weights = [sum(t.UNEQUAL) / (2 * size) for size in t.UNEQUAL for _ in range(size)]

    def losses():
        return F.cross_entropy(model(x), y, reduction="none") * x.new_tensor(weights)

    parameters = list(model.parameters())
    sizes, gn = [p.numel() for p in parameters], reference.sample_gradients(losses(), parameters)
    hessian = reference.dense_hessian(lambda: losses().mean(), parameters)
    expected = reference.first_order(gn, losses().mean().item(), sizes, 0.05)
    expected |= reference.second_order(hessian, gn, sizes)
    logged = job.log("unequal").steps[0]
    assert logged["max_ev"] == pytest.approx(expected.pop("max_ev"), rel=0.01)
    assert {"norm_test", "mean_gsnr", "trace", "tic_diag"} <= expected.keys()
    for key in expected.keys() - {"tic_trace"}:
        assert_same(logged[key], expected[key], key)


def test_rank_zero_alone_writes_and_every_rank_can_read_the_values(job):
    assert [path.name for path in job.folder.glob("equal*.json")] == ["equal.json"]
    assert job.seen("equal", 1)["output"] == job.seen("equal", 0)["output"]
    assert job.seen("equal", 0)["warnings"] == []


def test_a_quantity_that_fails_on_one_rank_is_skipped_on_all_and_costs_no_other(job):
    log, expected = job.log("failing"), one_process(joined)
    for rank in range(2):
        assert log.notes[rank]["flaky"] == {"skipped": f"on rank {rank}: ValueError: out of luck"}
    assert log.steps[2]["flaky"] > 0
    for key in ("norm_test", "max_ev"):
        assert_same(log.series(key)[1], expected.series(key)[1], key)
    assert job.seen("failing", 1)["notes"] == job.seen("failing", 0)["notes"]
    assert len(job.seen("failing", 0)["warnings"]) == 1
    assert job.seen("failing", 1)["warnings"] == []


def test_rank_zero_says_what_is_due(job):
    assert list(job.log("other_schedules").series("norm_test")[0]) == [0, 2]
    first, second = (job.seen("budgeted", rank) for rank in range(2))
    assert first["output"] == second["output"]
    assert 0 < len(job.log("budgeted").series("norm_test")[0]) < 150
    assert first["warnings"] == []


def test_a_forward_pass_that_talks_to_other_ranks_is_not_replayed(job):
    log = job.log("talking")
    assert "talks to other ranks" in log.notes[1]["norm_test"]["skipped"]
    assert log.steps[1].keys() == {"mini_batch_loss", "grad_norm"}


def test_distributed_false_gives_each_rank_its_own_log(job):
    for rank in range(2):
        x, y, _ = t.batch(0, rank, t.EQUAL)
        own = t.cross_entropy(t.seeded(t.cnn), x, y).item()
        assert job.log(f"apart{rank}").steps[0]["mini_batch_loss"] == pytest.approx(own)


def test_drift_is_found_with_its_place_and_size(job):
    log = job.log("drifting")
    assert log.observations[2]["replicas"]["drifted"] == {"3.bias": pytest.approx(0.25)}
    finding = diagnose(log)[0]
    assert (finding.code, finding.step, finding.where) == ("replica_drift", 2, "3.bias")
    assert 1 not in log.notes
    assert log.notes[2] == {"mini_batch_loss": {"method": ["estimate"]}}
    assert "replica_drift" not in [finding.code for finding in diagnose(job.log("equal"))]


@pytest.mark.parametrize(("scenario", "cause"), [("only_rank_zero", "within"), ("joined", "Join")])
def test_without_the_other_ranks_values_are_marked_partial(job, scenario, cause):
    assert job.log(scenario).notes == {
        step: {"mini_batch_loss": {"method": ["partial"]}} for step in range(t.STEPS)
    }
    (warning,) = job.seen(scenario, 0)["warnings"]
    assert cause in warning
    assert "distributed=False" in warning


def test_a_checkpoint_of_rank_zero_resumes_the_job(job):
    log, expected = job.log("resumed"), one_process(joined)
    for key in ("d2init", "update_size"):
        assert_same(log.series(key)[1], expected.series(key)[1], key)
    assert "checkpoint" in log.notes[0]["alpha"]["skipped"]
    assert_same(log.steps[1]["alpha"], expected.steps[1]["alpha"], "alpha")


def test_under_fsdp2_distances_go_on_from_the_ranks_own_state_only(job):
    log = job.log("sharded_resumed")
    assert_same(log.steps[1]["d2init"], one_process(joined).steps[1]["d2init"][2:], "d2init")
    assert log.notes == {2: {"d2init": {"method": ["partial"]}}}
    assert log.steps[2]["d2init"] == [0, 0, 0, 0]


@pytest.mark.parametrize(("value", "error"), [(True, ValueError), ("ddp", TypeError)])
def test_a_wrong_distributed_argument_raises_at_once(value, error):
    with pytest.raises(error, match="distributed"):
        Cockpit(t.cnn(), distributed=value)


def test_the_example_fills_the_panel(tmp_path):
    torchrun("examples/14_distributed.py", "--steps=7", f"--out={tmp_path}")
    assert empty_instruments(read_log(tmp_path / "digits")).keys() <= {"Accuracy"}
    assert is_drawn(tmp_path / "digits__primary.png")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_thread_of_a_link_aborts_a_rank_or_hangs_its_child_as_they_end(tmp_path):
    torchrun("-m", "tests.distributed.ending", tmp_path)
    for rank in range(2):
        seen = json.loads((tmp_path / f"{rank}.json").read_text())
        assert seen["open"] and "initial_parameters" in seen["state"]
        assert (seen["closed"], seen["at exit"], seen["child"]) == (0, 0, 7)


def test_attention_logits_are_the_largest_of_any_rank(job):
    steps, logits = job.log("attending").series("attention_logits")
    expected = one_process(joined, t.attentive).series("attention_logits")
    assert steps == expected.steps == list(range(t.STEPS))
    assert_same(dict(enumerate(logits)), dict(enumerate(expected.values)), "logits")


def test_spikes_name_their_rank_and_examples_add_up_over_ranks(job):
    log = job.log("spiking")
    data, optimizer = (event for event in log.events if event["event"] == "spike")
    assert (data["step"], data["data"]["cause"], data["data"]["rank"]) == (70, "data", 1)
    assert (optimizer["step"], optimizer["data"]["cause"]) == (101, "optimizer")
    suspects = log.suspects()
    # Examples travel every 16 steps, and the last step's with `close()`.
    assert suspects[0]["id"] == 5 and sum(row["seen"] for row in suspects) == 113 * 128


def test_a_rank_that_closes_alone_keeps_its_own_examples(job):
    for rank, size in enumerate(t.EQUAL):
        assert job.seen("closed_alone", rank) == {"examples": t.STEPS * size, "warnings": []}
