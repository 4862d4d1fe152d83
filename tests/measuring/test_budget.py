"""The budget, on a clock that only the test advances."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cockpit import Cockpit, meter
from cockpit import quantities as q
from cockpit.diagnosis import Finding
from tests.measuring.loops import network, observed


class Clock:
    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(meter, "now", Clock())
    return meter.now


class Costly(q.Quantity):
    def __init__(self, key, cost, schedule=None):
        super().__init__(schedule)
        self.key, self.cost = key, cost

    def compute(self, step):
        meter.now.seconds += self.cost
        return 0


class CostlyAlpha(q.Alpha):
    def measure(self, step, update):
        meter.now.seconds += 2
        return super().measure(step, update)


def run(clock, quantities, steps, seconds_per_step=lambda step: 1, **options):
    """The Cockpit, and the share of the training time that it took."""
    model = network()
    cockpit = Cockpit(model, quantities=quantities, strict=True, **options)
    optimizer, training = torch.optim.SGD(model.parameters(), 0.01), 0
    for step in range(steps):
        optimizer.zero_grad()
        with cockpit(step):
            F.cross_entropy(model(torch.randn(4, 4)), torch.randint(3, (4,))).backward()
            clock.seconds += seconds_per_step(step)
        optimizer.step()
        training += seconds_per_step(step)
    return cockpit, clock.seconds / training - 1


@pytest.mark.parametrize(("options", "share"), [({}, 0.1), ({"budget": 0.05}, 0.05)])
def test_the_share_is_met_and_split_equally(clock, options, share):
    quantities = [Costly("cheap", 0.2), Costly("middling", 1), Costly("dear", 4)]
    cockpit, taken = run(clock, quantities, 2000, **options)
    assert taken == pytest.approx(share, rel=0.06)
    for quantity in quantities:
        steps = cockpit.history.series(quantity.key).steps
        assert np.diff(steps).mean() == pytest.approx(3 * quantity.cost / share, rel=0.15)
        after_start_up = [step for step in steps if step > 5.2 / (0.75 * share)]
        assert np.diff(after_start_up).max() <= 3 * quantity.cost / share + 1


def test_what_costs_little_comes_every_step_and_leaves_its_part_to_the_rest(clock):
    cockpit, taken = run(clock, [Costly("cheap", 0.001), Costly("dear", 2)], 1200)
    assert len(cockpit.history.series("cheap").steps) >= 1199
    assert taken == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize("steps", [150, 200, 250, 300, 350])
def test_once_the_first_step_is_paid_for_the_share_is_not_exceeded(clock, steps):
    _, taken = run(clock, [Costly("cheap", 0.05), Costly("dear", 10)], steps)
    assert 0.06 < taken <= 0.1


def test_the_time_spent_on_a_finding_is_not_cockpits(clock):
    def always(log):
        return Finding("custom", "warning", 0, message="Look here")

    def wait(finding):
        clock.seconds += 10_000

    cockpit, _ = run(clock, [Costly("dear", 2)], 200, rules=[always], on_finding=wait)
    assert clock.seconds > 10_000
    assert np.diff(cockpit.history.series("dear").steps)[-1] <= 21


def test_the_step_after_an_alpha_step_counts(clock):
    cockpit, taken = run(clock, [CostlyAlpha()], 1000)
    assert taken == pytest.approx(0.1, rel=0.1)
    assert len(cockpit.history.series("alpha").steps) == pytest.approx(25, abs=2)


def test_a_pause_is_not_saved_up(clock):
    cockpit, _ = run(clock, [Costly("dear", 2)], 100, lambda step: 10_000 if step == 5 else 1)
    assert np.diff(cockpit.history.series("dear").steps)[1:].min() >= 20


def test_an_interval_and_a_schedule_take_no_notice_of_it(clock):
    cockpit, _ = run(clock, [Costly("a", 50), Costly("b", 50, 2)], 7, track_interval=3, budget=0.01)
    assert [cockpit.history.series(key).steps for key in "ab"] == [[0, 3, 6], [0, 2, 4, 6]]
    cockpit, _ = run(clock, [Costly("a", 50), Costly("b", 50, 2)], 7)
    assert [cockpit.history.series(key).steps for key in "ab"] == [[0], [0, 2, 4, 6]]


def test_values_and_training_are_what_they_are_without_it():
    found = observed(steps=range(60), track_interval=None, budget=1)
    for step, logged in found.cockpit.output.items():
        found.check(steps=[step], keys=logged.keys())
    assert found.cockpit.output[0].keys() >= {"alpha", "max_ev", "tic_diag", "hist_2d"}


@pytest.mark.parametrize("budget", [0, -0.1, 5, float("nan"), "5%", True])
def test_a_budget_that_is_no_share(budget):
    with pytest.raises((TypeError, ValueError), match="budget"):
        Cockpit(network(), budget=budget)
