"""A spike gets its cause by experiment, its rows and layers, a finding and a replay."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cockpit import Cockpit, diagnose, read_log
from cockpit.checks.batches.detector import Detector
from cockpit.checks.monitor import NanCase
from cockpit.diagnosis import Finding, cause_first
from tests.harness import assert_identical, training_state

AT, BAD = 75, [3, 8, 9, 17, 20, 21, 26, 30]


class WithItsLoss(nn.Sequential):
    def forward(self, x, y):
        return {"loss": F.cross_entropy(super().forward(x), y)}


LOSSES = {
    "classes": lambda model, x, y: F.cross_entropy(model(x), y.argmax(1)),
    "summed": lambda model, x, y: F.cross_entropy(model(x), y.argmax(1), reduction="sum") / 5,
    "soft": lambda model, x, y: F.cross_entropy(model(x), (3 * y).softmax(1)),
    "in the model": lambda model, x, y: model(x, y.argmax(1))["loss"],
    "squared": lambda model, x, y: F.mse_loss(model(x), y),
    "by hand": lambda model, x, y: (y - model(x)).square().mean(),
    "unknown": lambda model, x, y: torch.hypot(model(x) - y, torch.ones(())).sub(1).mean(),
}


def wrong_targets(run, x, y):
    y[BAD] = -3 * y[BAD]


def jump(run, x, y):
    run.optimizer.param_groups[0]["lr"] *= 60


def stale_first_layer(run, x, y):
    run.optimizer.state[run.model[0].weight]["exp_avg"] = 30 * torch.randn_like(run.model[0].weight)


class Loop:
    def __init__(
        self, faults, loss="classes", path=None, parts=1, device="cpu", steps=90, **options
    ):
        torch.manual_seed(0)
        kind = WithItsLoss if loss == "in the model" else nn.Sequential
        layers = nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.05), nn.Linear(32, 4)
        self.model, teacher = kind(*layers).to(device), torch.randn(8, 4)
        self.optimizer, self.losses = torch.optim.Adam(self.model.parameters(), 0.02), []
        is_plain, buffer = options.pop("plain", False), torch.empty(32, 8, device=device)
        options = {"quantities": [], "strict": True, "optimizer": self.optimizer, **options}
        self.cockpit = cockpit = None if is_plain else Cockpit(self.model, path, **options)
        for step in range(steps):
            y = (x := torch.randn(32, 8)) @ teacher
            self.optimizer.param_groups[0]["lr"] = 0.02
            faults.get(step, lambda *_: None)(self, x, y)
            x = buffer.copy_(x) if device == "cpu" else x.to(device)
            self.optimizer.zero_grad()
            for part, rows in enumerate(torch.arange(32).chunk(parts), 1):
                inputs = x if parts == 1 else x[rows]
                value = LOSSES[loss](self.model, inputs, y[rows].to(device)) / parts
                info = {"sample_ids": 1000 * step + rows} if loss != "unknown" else None
                with cockpit(step, info, part == parts) if cockpit else nullcontext():
                    value.backward()
            self.losses.append(value.detach())
            self.optimizer.step()
        if cockpit:
            cockpit.close()
            events = cockpit.history.events
            self.spikes = {e["step"]: e["data"] for e in events if e["event"] == "spike"}


@pytest.mark.parametrize("loss", LOSSES)
def test_bad_rows_are_named(loss):
    run = Loop({AT: wrong_targets}, loss)
    assert list(run.spikes) == [AT]
    spike = run.spikes[AT]
    assert spike["cause"] == "data" and spike["layers"]
    assert len(set(spike["rows"][:8]) & set(BAD)) >= 7
    assert spike["loss"] == pytest.approx(float(run.losses[AT]))
    assert ("other_loss" in spike) == (loss != "unknown")
    if loss != "unknown":
        assert spike["ids"] == [1000 * AT + row for row in spike["rows"]]
        assert spike["other_loss"] < 2 * spike["usual_loss"] < spike["loss"]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_jump_of_the_rate_is_the_optimizers(loss):
    spikes = Loop({AT: jump}, loss).spikes
    assert list(spikes) == [AT + 1]
    assert (spikes[AT + 1]["cause"], spikes[AT + 1]["rows"]) == ("optimizer", [])
    assert "from 0.02 to 1.2" in spikes[AT + 1]["why"]


def test_the_other_loss_is_that_of_an_earlier_batch_at_the_spikes_weights():
    seen = {}

    def note(step):
        def fault(run, x, y):
            seen[step] = x.clone(), y.argmax(1), torch.get_rng_state()

        return fault

    run = Loop({56: note(56), 72: note(72), AT: jump})
    run.cockpit.worst_spike.replay(run.model)
    losses = []
    for x, y, state in seen.values():
        torch.set_rng_state(state)
        losses.append(F.cross_entropy(run.model(x).double(), y).item())
    assert run.spikes[AT + 1]["other_loss"] == pytest.approx(sum(losses) / 2, rel=1e-5)


def test_a_spike_that_grows_tenfold_is_a_new_one():
    def blow_up(run, x, y):
        run.optimizer.param_groups[0]["lr"] = 30

    run = Loop({AT: jump, AT + 3: blow_up}, "squared")
    assert list(run.spikes) == [AT + 1, AT + 4] and run.cockpit.worst_spike.step == AT + 4


def test_stale_state_names_its_layer():
    (spike,) = Loop({AT: stale_first_layer}).spikes.values()
    assert (spike["cause"], spike["layers"]) == ("optimizer", ["0"])


def test_without_an_experiment_or_a_jump_a_lasting_spike_is_unknown():
    (spike,) = Loop({AT: stale_first_layer}, "unknown").spikes.values()
    assert spike["cause"] == "unknown" and "no experiment" in spike["why"]


def test_a_spike_of_the_gradient_alone():
    def one_huge_feature(run, x, y):
        x[5, 7] = 1e4

    def unused_feature(run, x, y):
        x[:, 7], run.model[0].weight.data[:, 7] = 0, 0

    def both(run, x, y):
        unused_feature(run, x, y)
        one_huge_feature(run, x, y)

    spike = Loop(
        {**dict.fromkeys(range(AT), unused_feature), AT: both}, "squared", steps=AT + 1
    ).spikes[AT]
    assert (spike["cause"], spike["layers"]) == ("data", ["0"])
    assert spike["grad_norm"] > 10 * spike["usual_grad_norm"]


def test_rows_are_numbered_through_the_micro_batches():
    spike = Loop({AT: wrong_targets}, parts=4).spikes[AT]
    assert spike["cause"] == "data" and len(set(spike["rows"][:8]) & set(BAD)) >= 7
    assert spike["ids"] == [1000 * AT + row for row in spike["rows"]]


def test_one_finding_and_the_worst_batch_replays(tmp_path):
    def worse(run, x, y):
        y.neg_()

    faults = {60: wrong_targets, AT: worse, 79: wrong_targets}
    run = Loop(faults, path=tmp_path / "run")
    assert {step: spike["cause"] for step, spike in run.spikes.items()} == dict.fromkeys(
        faults, "data"
    )
    (found,) = diagnose(read_log(tmp_path / "run"))
    assert (found.code, found.severity, found.evidence["steps"]) == (
        "loss_spikes",
        "warning",
        [*faults],
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.json", "run.spike.pt"]
    case = NanCase.load(tmp_path / found.evidence["file"])
    assert case.step == AT
    assert torch.equal(F.cross_entropy(case.replay(run.model), case.target), run.losses[AT])


@pytest.mark.parametrize("loss", ["classes", "in the model", "by hand"])
def test_the_experiments_leave_no_trace(loss):
    faults = {60: wrong_targets, AT: jump}
    plain = training_state(Loop(faults, loss, plain=True).model)
    run = Loop(faults, loss)
    assert_identical(training_state(run.model), plain)
    assert all("other_loss" in spike for spike in run.spikes.values()) and len(run.spikes) == 2


def test_experiments_are_limited_and_spikes_are_not():
    spikes = Loop(dict.fromkeys(range(60, 160, 4), wrong_targets), "squared", steps=162).spikes
    assert len(spikes) == 25 and {spike["cause"] for spike in spikes.values()} == {"data"}
    assert 10 <= sum("other_loss" in spike for spike in spikes.values()) <= 16


def test_a_sound_run_has_none_and_writes_no_file(tmp_path):
    run = Loop({}, path=tmp_path / "run", steps=300)
    assert not run.spikes and run.cockpit.worst_spike is None
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_a_warm_restart_is_a_remark():
    def decayed(run, x, y):
        run.optimizer.param_groups[0]["lr"] = 0.002

    def high(run, x, y):
        run.optimizer.param_groups[0]["lr"] = 0.4

    faults = {**dict.fromkeys(range(5), high), **dict.fromkeys(range(50, AT), decayed)}
    run = Loop({**faults, **dict.fromkeys(range(AT, AT + 3), high)}, "squared")
    assert [(f.code, f.severity) for f in run.cockpit.diagnose()] == [("loss_spikes", "info")]


@pytest.mark.parametrize(("cause", "count"), [("optimizer", 1), ("data", 2)])
def test_a_high_rate_explains_no_spike_of_the_data(cause, count):
    spikes = Finding("loss_spikes", "warning", 9, evidence={"causes": {cause: 1}})
    assert len(cause_first([spikes, Finding("lr_too_high", "warning", 5)])) == count


def test_a_lasting_change_is_one_spike():
    detector, noise = Detector(), 0.05 * torch.randn(400)
    jumps = [
        detector.judge(1 + 2 * (step >= 100) + 5 * (step == 300) + float(x), 1.0, 32)
        for step, x in enumerate(noise)
    ]
    assert [step for step, jump in enumerate(jumps) if jump and not jump.is_aftermath] == [100, 300]
