"""The noise scale's interval, against brute force and against problems with a known value."""

import io
import math

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.noise_scale import PROBLEMS, verdicts
from cockpit import Cockpit
from cockpit.quantities import NoiseScale, Quantity
from cockpit.quantities.signal_filter import Batch, observe

WIDTH = 30


def gradients(rng, truth, size):
    """Samples with Σ = I, around a mean that gives the noise scale `truth`."""
    return rng.standard_normal((size, WIDTH)) + truth**-0.5


def estimates(batches, memory=0.9):
    belief, found = None, {}
    for step, gn in batches.items():
        g = gn.mean(0)
        belief, found[step] = observe(belief, Batch.of((gn**2).sum(1), gn @ g, g @ g), step, memory)
    return found


def tracked(batches, quantity):
    """A linear loss, whose per-sample gradients are its inputs."""
    model = nn.Linear(WIDTH, 1, bias=False).double()
    cockpit = Cockpit(model, None, quantities=[quantity], diagnosis=False)
    for step, gn in batches.items():
        model.zero_grad()
        loss = model(torch.tensor(gn)).mean()
        with cockpit(step):
            loss.backward()
    cockpit.close()
    return cockpit


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear, SGD, 32", "digits MLP, Adam, 32"])
def test_the_interval_holds_the_brute_force_value_in_training(name):
    for schedule, checked in verdicts(PROBLEMS[name], seed=0).items():
        holds, is_near = np.mean(checked, axis=0)
        assert len(checked) > 20
        assert min(holds, is_near) >= 0.9, schedule


@pytest.mark.parametrize("size", [2, 8, 64, 1024])
@pytest.mark.parametrize("truth", [0.01, 3, 100, 1e5])
@pytest.mark.parametrize("memory", [0, 0.9])
def test_the_interval_holds_a_known_value(size, truth, memory):
    rng = np.random.default_rng(0)
    found = estimates({10 * n: gradients(rng, truth, size) for n in range(100)}, memory).values()
    assert all(0 <= low <= value <= high for low, value, high in found)
    assert np.mean([low <= truth <= high for low, _, high in found]) >= 0.9
    if memory or size > 2:  # Two samples alone bound little.
        assert np.median([low for low, _, _ in found]) >= min(truth, 2 * size) / 4


@pytest.mark.parametrize("truth", [2, 32])
@pytest.mark.parametrize("decay", [1, 0.9])
def test_heavy_tails_that_most_batches_miss(truth, decay):
    rng, batches = np.random.default_rng(0), {}
    for n in range(100):
        sizes = np.exp(rng.standard_normal((32, 1)) - 1)  # Their squares have a mean of 1.
        batches[10 * n] = decay**n * (sizes * rng.standard_normal((32, WIDTH)) + truth**-0.5)
    lows, _, highs = np.transpose([*estimates(batches).values()])
    assert np.mean((lows <= truth) & (truth <= highs)) >= 0.9
    assert np.mean(lows >= truth / 4) >= 0.9


@pytest.mark.parametrize(("before", "after"), [(2, 2000), (2000, 2)])
def test_a_batch_that_disagrees_overrules_the_past(before, after):
    rng = np.random.default_rng(0)
    batches = {step: gradients(rng, before if step < 500 else after, 32) for step in range(505)}
    for low, _, high in list(estimates(batches).values())[500:]:
        assert min(after, 64) / 4 <= low <= after <= high


def test_pooling_tightens_the_bound_and_fades_with_the_steps():
    rng = np.random.default_rng(0)
    past = {step: gradients(rng, 1e4, 32) for step in range(0, 200, 10)}
    last = gradients(rng, 1e4, 32)
    soon, late = (estimates({**past, step: last})[step].low for step in (200, 10**6))
    alone = estimates({**past, 200: last}, memory=0)[200].low
    assert alone == estimates({0: last})[0].low == pytest.approx(late, rel=1e-3)
    assert soon > 1.5 * alone


def test_the_past_still_counts_when_the_batch_size_changes():
    rng = np.random.default_rng(0)
    past = {step: gradients(rng, 10, 1024) for step in range(20)}
    last = gradients(rng, 10, 16)
    pooled, alone = estimates({**past, 20: last})[20], estimates({20: last})[20]
    assert alone.low < pooled.low <= 10 <= pooled.high < alone.high


def test_the_note_and_the_value():
    rng = np.random.default_rng(0)
    clear, lost = gradients(rng, 2, 256), gradients(rng, 1, 256)
    lost -= lost.mean(0)
    cockpit = tracked({0: clear, 1: lost, 2: np.ones((4, WIDTH))}, NoiseScale(1, smoothing=0))
    values, notes = (
        [table[s]["noise_scale"] for s in range(3)] for table in (cockpit.output, cockpit.notes)
    )
    noise = clear.var(0, ddof=1).sum()
    plain = noise / ((clear.mean(0) ** 2).sum() - noise / 256)
    assert values == [pytest.approx(plain, rel=0.02), math.inf, 0]
    low, _, high = estimates({0: clear})[0]
    assert notes[0] == {"method": ["estimate"], "interval": pytest.approx([low, high])}
    assert 256 < notes[1]["interval"][0] < notes[1]["interval"][1] == math.inf


def test_the_state_carries_the_pool_and_the_released_one_loads():
    rng = np.random.default_rng(0)
    batches = [(step, gradients(rng, 20, 32)) for step in range(6)]
    whole = tracked(dict(batches), NoiseScale(1)).notes[5]
    tracked(dict(batches[:5]), first := NoiseScale(1))
    torch.save(first.state_dict(), file := io.BytesIO())
    second = NoiseScale(1)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert tracked(dict(batches[5:]), second).notes[5] == whole
    second.load_state_dict({"noise": 3.0, "signal": -1.0})
    fresh = tracked(dict(batches[5:]), NoiseScale(1)).notes[5]
    assert tracked(dict(batches[5:]), second).notes[5] == fresh != whole


@pytest.mark.parametrize("interval", [(2, 1), (math.nan, 1)])
def test_an_interval_must_be_in_order(interval):
    class Own(Quantity):
        key = "own"

        def compute(self, step):
            step.note("estimate", interval=interval)

    with pytest.warns(match="from low to high"):
        assert "skipped" in tracked({0: np.ones((2, WIDTH))}, Own(1)).notes[0]["own"]
