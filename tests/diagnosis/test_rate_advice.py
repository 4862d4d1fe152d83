"""`advise` on real runs whose best rate is known, and on those of which it can know nothing."""

import json
import random
import subprocess
import sys
from copy import copy
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks import advice as benchmark
from cockpit import Cockpit, Log, advise, diagnose, read_log
from cockpit.advice import as_text
from cockpit.cli import main
from cockpit.diagnosis.pace import headroom, momentum, pace
from cockpit.diagnosis.run import Run
from cockpit.quantities import Alpha, GradNorm, HessMaxEV, NoiseScale, UpdateSize
from tests.diagnosis import programs, test_moving_targets
from tests.diagnosis.test_rules import SHOWCASES, damaged
from tests.diagnosis.training import Training, validating


def adam(rate):
    return lambda model: torch.optim.Adam(model.parameters(), rate)


@cache
def on_digits(rate):
    """The log, and the held-out loss at the end."""
    run = Training(optimizer=adam(rate), quantities=[Alpha(25)], steps=200).train()
    run.cockpit.close()
    return run.cockpit.history, F.cross_entropy(run.model(run.held_x), run.held_y).item()


def trained(model, optimizer, loss_at, steps, quantities=(), **options):
    cockpit = Cockpit(model, quantities=quantities, optimizer=optimizer, strict=True, **options)
    for step in range(steps):
        optimizer.zero_grad()
        with cockpit(step):
            loss_at(step).backward()
        optimizer.step()
    cockpit.close()
    return cockpit.history


def regression(rate, steps, batch=16, features=20, noise=1.0, beta=0.0, **options):
    """The Hessian is 2 I, and the lowest loss `noise` squared."""
    torch.manual_seed(0)
    model = nn.Linear(features, 1, bias=False)

    def loss_at(step):
        x = torch.randn(batch, features)
        return F.mse_loss(model(x), x[:, :1] + noise * torch.randn(batch, 1))

    optimizer = torch.optim.SGD(model.parameters(), rate, beta)
    return trained(model, optimizer, loss_at, steps, **options)


def rate_advice(log):
    return advise(log)["learning_rate"]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("rate", "verdict"), [(1e-4, "raise"), (1e-2, "keep"), (0.3, "lower")])
def test_following_the_advice_lowers_the_held_out_loss(rate, verdict):
    log, loss = on_digits(rate)
    advice = rate_advice(log)
    assert advice["verdict"] == verdict
    codes = {finding.code for finding in diagnose(log)}
    assert codes <= {"raise": {"lr_too_low"}, "keep": set()}.get(verdict, codes - {"lr_too_low"})
    if verdict == "keep":
        assert advice["factor"] == 1 and loss < min(on_digits(1e-4)[1], on_digits(0.3)[1]) / 2
    else:
        run = Training(optimizer=adam(rate * advice["factor"]), observed=False).train(200)
        assert F.cross_entropy(run.model(run.held_x), run.held_y) < loss / 2


def test_a_rate_30_times_too_low_gets_a_remark_that_agrees_with_the_advice():
    log, loss = on_digits(3e-4)
    assert loss > 2 * on_digits(1e-2)[1]
    (finding,), advice = diagnose(log), rate_advice(log)
    assert (finding.code, finding.severity) == ("lr_too_low", "info")
    assert advice["verdict"] == "raise" and f"by {advice['factor']:.0f}," in finding.fix


@pytest.mark.parametrize("beta", [0, 0.5, 0.9])
def test_the_noise_is_the_loss_above_the_minimum(beta):
    quantities = [GradNorm(5), UpdateSize(5)]
    log = regression(0.18 * (1 - beta), 300, 32, 80, beta=beta, quantities=quantities)
    late = np.mean(log.vitals["loss"].values[75:])
    assert pace(Run(log)).noise == pytest.approx(1 - 1 / late, rel=0.25)
    assert rate_advice(log)["verdict"] == "lower", pace(Run(log))
    # A log of 0.1.0 has no settings.
    older = copy(log)
    older._settings = {}
    assert momentum(Run(log)) == beta
    assert beta == 0.5 or momentum(Run(older)) == beta


def test_a_converged_run_with_little_noise_keeps_its_rate():
    assert rate_advice(regression(0.04, 300, batch=256, features=4))["verdict"] == "keep"


def test_the_factor_stays_within_the_stability_limit():
    def run(*quantities):
        torch.manual_seed(0)
        model, x = nn.Linear(2, 1, bias=False), torch.tensor([[3.0, 0], [0, 0.15]])
        optimizer = torch.optim.SGD(model.parameters(), 0.03)
        y = torch.tensor([[0.0], [1.0]])
        options = {"quantities": [GradNorm(9), UpdateSize(9), *quantities], "diagnosis": False}
        return trained(model, optimizer, lambda _: F.mse_loss(model(x), y), 120, **options)

    log = run(HessMaxEV(60))
    assert headroom(Run(log)) == pytest.approx(2 / 9 / 0.03, rel=0.02)
    assert rate_advice(log)["factor"] == 3 < rate_advice(run())["factor"]


@pytest.mark.parametrize(("cause", "verdict"), [("data", "keep"), ("optimizer", "lower")])
def test_spikes_from_bad_batches_are_not_held_against_the_rate(cause, verdict):
    log = copy(on_digits(1e-2)[0])
    for step in (20, 40):
        log.add({"step": step, "vitals": {"loss": [6.0]}})
        log.add({"step": step, "event": "spike", "data": {"cause": cause}})
    assert rate_advice(log)["verdict"] == verdict


def test_a_rate_that_has_caused_a_spike_is_not_raised():
    log = copy(on_digits(3e-4)[0])
    log.add({"step": 150, "event": "spike", "data": {"cause": "optimizer"}})
    assert rate_advice(log)["verdict"] == "keep"
    assert "lr_too_low" not in {finding.code for finding in diagnose(log)}


def warming_up(optimizer):
    return torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=200)


@pytest.mark.parametrize(
    ("program", "steps", "reason"),
    [
        ({}, 20, "20 steps"),
        ({"schedule": warming_up}, 110, "warming up"),
        ({"body": programs.never_clearing, "evaluate": validating()}, 20, "zero_grad_missing"),
        ({"diagnosis": False}, 110, "Too few updates"),
    ],
)
def test_it_says_what_it_lacks(program, steps, reason):
    for advice in advise(Training(**program).train(steps).cockpit.history).values():
        assert (advice["verdict"], advice["factor"]) == ("unknown", 1)
        assert reason in advice["why"]


@pytest.mark.parametrize(
    "loss_of",
    [
        test_moving_targets.growing_returns,
        test_moving_targets.a_policy_gradient,
        test_moving_targets.an_actor_whose_critic_drifts,
        pytest.param(test_moving_targets.longer_episodes, marks=pytest.mark.slow),
    ],
)
def test_a_loss_whose_target_moves_gets_no_advice(loss_of):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    log = trained(model, optimizer, lambda step: loss_of(model, step), 120)
    assert rate_advice(log)["verdict"] == "unknown"


@pytest.mark.slow
@pytest.mark.parametrize("joined", [False, True])
def test_neither_does_either_half_of_a_gan(joined):
    torch.manual_seed(0)
    models = maker, critic = [
        nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, outputs)) for outputs in (2, 1)
    ]
    optimizers = [torch.optim.Adam(model.parameters(), 2e-4, (0.5, 0.999)) for model in models]
    cockpits = [
        Cockpit(model, quantities=[], optimizer=optimizer)
        for model, optimizer in zip(models, optimizers, strict=True)
    ]
    bce, ones = F.binary_cross_entropy_with_logits, torch.ones(32, 1)

    def critics_loss():
        real, fake = 2 + torch.randn(32, 2) / 2, maker(torch.randn(32, 2)).detach()
        if joined:
            return bce(critic(torch.cat([real, fake])), torch.cat([ones, 0 * ones]))
        return bce(critic(real), ones) + bce(critic(fake), 0 * ones)

    losses = (lambda: bce(critic(maker(torch.randn(32, 2))), ones)), critics_loss
    for step in range(150):
        for cockpit, optimizer, loss in zip(cockpits, optimizers, losses, strict=True):
            optimizer.zero_grad()
            with cockpit(step):
                loss().backward()
            optimizer.step()
    assert [rate_advice(cockpit.history)["verdict"] for cockpit in cockpits] == ["unknown"] * 2


def test_a_batch_that_is_mostly_noise_is_doubled():
    # At its equilibrium, the noise scale of this run is 80 / 0.05, which is 100 batches.
    log = regression(0.01, 400, features=80, quantities=[NoiseScale(20)])
    assert [advice["factor"] for advice in advise(log).values()] == [1, 2]


@pytest.mark.parametrize(("scale", "verdict"), [(5.0, "lower"), (40.0, "unknown")])
def test_the_batch_against_other_noise_scales(scale, verdict):
    log = copy(on_digits(1e-2)[0])
    log.steps = {step: {"noise_scale": scale} for step in range(0, 200, 20)}
    log.notes = {step: {"noise_scale": {"interval": [scale / 2, 2 * scale]}} for step in log.steps}
    advice = advise(log)["batch_size"]
    assert advice["verdict"] == verdict and "takes 32 examples" in advice["why"]


def test_a_damaged_log_gets_an_answer():
    log, draw = on_digits(3e-4)[0], random.Random(0)
    for chance in (0.003, 0.01, 0.03, 0.1, 0.3):
        edited = copy(log)
        for name in ("observations", "steps", "_settings"):
            table = getattr(log, name).items()
            rows = {s: {k: damaged(v, chance, draw) for k, v in row.items()} for s, row in table}
            setattr(edited, name, rows)
        assert json.dumps(advise(edited), allow_nan=False)
    assert rate_advice(Log())["why"] == "The log holds no finite loss."
    with pytest.raises(TypeError, match="advise takes a Log or a path, got int"):
        advise(3)


@pytest.mark.skipif(not SHOWCASES, reason="the logs of 2020 are not here")
def test_the_quadratic_of_2020_could_take_a_higher_rate():
    log = read_log(next(path for path in SHOWCASES if "quadratic_deep" in path.name))
    limit = 2 / max(log.series("max_ev").values)
    assert 1 < rate_advice(log)["factor"] < limit / max(log.vitals["learning_rate"].values)


def test_the_commands_show_it_without_torch(tmp_path, capsys):
    log = regression(1e-4, 110, logpath=tmp_path / "run")
    advice = advise(log)
    assert advice["learning_rate"]["verdict"] == "raise"
    assert main(["advise", str(log.path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == advice
    assert main(["diagnose", str(log.path)]) == 0
    assert as_text({"learning_rate": advice["learning_rate"]}) in capsys.readouterr().out
    assert main(["advise", str(tmp_path / "absent")]) == 1

    command = [sys.executable, "-X", "importtime", "-m", "cockpit", "advise", log.path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == as_text(advice) + "\n"
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_the_benchmark_counts_a_move_from_the_best_rate_as_wrong():
    cases = [(-2, "raise", 3, 1.5), (0, "raise", 1, 2), (1, "keep", 2, 2), (2, "raise", 5, 5)]
    lines = benchmark.rate_summary([benchmark.Outcome(None, *case) for case in cases])
    assert lines[1].endswith("1 of 3, 33.3%") and lines[2].endswith("2 of 4, 50.0%")
    assert "0% in the median, and 25% on average" in lines[3]
