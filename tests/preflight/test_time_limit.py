"""The range test under `max_seconds`, on a clock that counts the calls of the loss."""

import math
from operator import length_hint

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cockpit import preflight
from cockpit.checks.preflight import lr_range_test

DATA = [(torch.ones(4, 1), torch.zeros(4, 1))]
STEPS = 8


@pytest.fixture
def quadratic(monkeypatch):
    """A step takes a second and multiplies w by 1 − 2 · rate, so rates above 1 diverge."""
    ticks = iter(range(10**6))  # Unlike a counter, an iterator is not put back after each run.
    monkeypatch.setattr("time.monotonic", lambda: -length_hint(ticks))

    def slow_loss(output, y):
        next(ticks)
        return F.mse_loss(output, y)

    def arguments(rate):
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        return model, slow_loss, DATA, torch.optim.SGD(model.parameters(), rate)

    return arguments


@pytest.mark.parametrize("rate", [1e-4, 0.02, 0.3])
def test_runs_are_shortened_so_that_the_search_ends(quadratic, rate):
    test = lr_range_test(*quadratic(rate), max_seconds=240)
    assert "runs of 20 steps" in test.summary and test.best == 0.3 and not test.is_cut_short


@pytest.mark.parametrize("rates", [None, [1e-3, 0.01, 0.1, 0.4]])
@pytest.mark.parametrize("rate", [1e-5, 0.999])
def test_wherever_time_ends_the_verdict_is_the_full_one_or_none(quadratic, rate, rates):
    full = lr_range_test(*quadratic(rate), rates, steps=STEPS, max_seconds=None)
    assert full.findings
    for runs in range(len(full.rates) + 1):
        test = lr_range_test(*quadratic(rate), rates, steps=STEPS, max_seconds=STEPS * (runs + 1.5))
        assert len(test.rates) == runs and test.is_cut_short == (runs < len(full.rates))
        if test.is_cut_short:
            assert (test.best, test.suggested, test.findings) == (None, None, [])
            assert test.status == "skipped" and "before the best rate was found" in test.summary
        else:
            assert (test.best, test.findings) == (full.best, full.findings)


def test_a_run_that_diverged_is_reported_without_a_best_rate(quadratic):
    test = lr_range_test(*quadratic(3), [0.01, 0.1, 0.4], steps=STEPS, max_seconds=2.8 * STEPS)
    (finding,) = test.findings
    assert test.losses[-1] == math.inf and test.is_cut_short
    assert finding.code == "lr_too_high" and "best" not in f"{finding} {finding.evidence}"


def test_the_report_and_its_curve_say_that_time_ran_out(quadratic):
    report = preflight(*quadratic(1e-4), max_seconds=110)
    assert len(report.range_test.rates) >= 3 and report.range_test.is_cut_short
    assert "Time ran out before the best learning rate" in " ".join(str(report).split())
    assert "best" not in report.as_dict()["checks"]["learning_rate"]["values"]
    figure = report.plot()
    assert "cut short" in figure.axes[0].get_title("left")
    assert [text.get_text() for text in figure.legends[0].texts] == [
        "untrained",
        "configured 0.0001",
    ]
