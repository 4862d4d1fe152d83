"""Train a fresh copy at each learning rate, see which gets furthest, and judge the user's."""

import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from numbers import Real
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from cockpit.arguments import whole_number
from cockpit.checks.preflight.baseline import baseline
from cockpit.checks.preflight.optimizers import configured_rate, optimizer_for, peak_rate
from cockpit.checks.preflight.result import Result
from cockpit.checks.preflight.sample import repeated
from cockpit.checks.preflight.subject import Subject
from cockpit.diagnosis.finding import Finding
from cockpit.errors import Skip, reason_of
from cockpit.text import counted, number

if TYPE_CHECKING:
    from cockpit.display.figure import PanelFigure

_STEPS, _FEWEST_STEPS = 40, 12
# The untrained run, the configured rate, six powers of ten, three next to the best, and one spare.
_USUAL_RUNS, _FEWEST_RUNS = 12, 3
# A run has diverged if its late loss is this many times the untrained one, or the baseline.
_DIVERGED = 4
_HOPELESS = 1e6
_GRID = [float(f"{digit}e{power}") for power in range(-12, 4) for digit in (1, 3)]
_DECADES = _GRID[::2]
_ALWAYS = (1e-5, 1.0)
# Rates this close count as one.
_SAME = 1.4
# In multiples of the best rate. Sound programs run at a few hundredths of it, and a warm-up
# permits several times as much.
_LOW, _FAR_TOO_LOW, _TOO_HIGH_FOR_A_WARM_UP = 1 / 30, 1 / 900, 29


@dataclass(repr=False)
class RangeTest(Result):
    """The outcome of the learning-rate range test.

    Attributes:
        rates: Those that were tried, in rising order. The configured one is among them.
        losses: The mean loss over the last quarter of each run. Infinite where it diverged.
        untrained: The loss on those same batches without training.
        configured: The optimizer's rate. With several groups, the highest.
        best: The rate with the lowest loss.
        suggested: The rate one below the best.
        is_cut_short: Whether `max_seconds` ended the search. Then `best` and `suggested` are None.
    """

    name: str = "learning_rate"
    rates: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    untrained: float | None = None
    configured: float | None = None
    best: float | None = None
    suggested: float | None = None
    is_cut_short: bool = False

    @property
    def lowers_loss(self) -> bool:
        """Whether the best rate takes a twentieth off the loss. If not, it is best by chance."""
        if self.untrained is None or not self.losses:
            return False
        return self.untrained - min(self.losses) > 0.05 * abs(self.untrained)

    def plot(self, file: str | os.PathLike[str] | None = None) -> "PanelFigure":
        """Draw the curve, which needs no display, and save it if a .png, .pdf or .svg is named."""
        from cockpit.checks.preflight.range_plot import plot_range_test

        if not self.rates:
            raise ValueError(f"there is no curve, since the range test was skipped: {self.summary}")
        marks = self.configured, self.best, self.suggested
        title = "Learning-rate range test" + ", cut short by max_seconds" * self.is_cut_short
        return plot_range_test(title, self.rates, self.losses, self.untrained, marks, file)


def lr_range_test(
    model: nn.Module,
    lossfunc: Callable[..., Any] | None,
    train_loader: Iterable[Any],
    optimizer: Optimizer,
    rates: Iterable[float] | None = None,
    *,
    steps: int | None = None,
    max_grad_norm: float | None = None,
    max_seconds: float | None = 120,
) -> RangeTest:
    """Train a fresh copy of the model and the optimizer at each rate, on the same batches.

    The arguments that are not listed are those of `preflight`.

    Args:
        rates: The rates to try besides the configured one. By default powers of ten on both sides
            of the best, and the steps of about three next to it.
        steps: The length of each run. By default 40, or down to 12 to stay within `max_seconds`.
    """
    chosen = _chosen_rates(rates)
    steps = None if steps is None else whole_number(steps, "steps", 4)
    subject = Subject(model, lossfunc, train_loader, optimizer, None, max_grad_norm, max_seconds)
    constant = subject.run(Result("baseline"), baseline).values.get("baseline_loss")
    return subject.run(RangeTest(), partial(range_test, rates=chosen, steps=steps), constant, 1.0)


def range_test(
    subject: Subject,
    constant: float | None,
    time_share: float,
    result: RangeTest,
    rates: list[float] | None = None,
    steps: int | None = None,
) -> None:
    """`constant` is the baseline loss, where it is known."""
    result.configured = configured = configured_rate(subject.optimizer)
    is_late = subject.timer(time_share)
    steps = steps or _affordable_steps(subject, time_share * subject.max_seconds, result)
    late = steps // 4
    batches = repeated(subject.usable_batches, steps)
    untrained = _train(subject, 0.0, batches, math.inf, is_late)
    if untrained is None:
        raise _out_of_time(result, f"no run of {steps} steps came to its end")
    if len(untrained) < steps:
        raise Skip("the loss is not finite, even at a rate of zero")
    result.untrained = start = fmean(untrained[-late:])
    # A loss of unknown kind may be near zero by chance, or below it.
    scale = max(abs(start), 1.0 if constant is None else constant)
    runs: dict[float, list[float]] = {}
    scores: dict[float, float] = {}
    while rate := _next_rate(scores, configured, start, rates):
        if (losses := _train(subject, rate, batches, _HOPELESS * scale, is_late)) is None:
            break
        score = fmean(losses[-late:]) if len(losses) == steps else math.inf
        runs[rate] = losses[-late:]
        scores[rate] = score if score <= start + (_DIVERGED - 1) * scale else math.inf
    result.rates = sorted(scores)
    result.losses = [scores[rate] for rate in result.rates]
    if _next_rate(scores, configured, start, rates) is not None:
        detail = f"it made {counted(len(scores), 'run')} of {steps} steps"
        # Two finished runs show this, whichever rate is the best.
        if scores.get(configured) == math.inf and math.isfinite(result.losses[0]):
            result.findings.append(_rate_finding(result, "lr_too_high", "warning", configured))
        raise _out_of_time(result, detail)
    if not any(map(math.isfinite, result.losses)):
        if rates is not None and configured in scores:
            result.findings.append(_rate_finding(result, "lr_too_high", "warning", configured))
        raise Skip(f"training diverges at every rate, down to {number(result.rates[0])}")
    result.best = best = min(result.rates, key=scores.__getitem__)
    result.suggested = result.rates[max(result.rates.index(best) - 1, 0)]
    result.values = {"configured": configured, "best": best, "suggested": result.suggested}
    result.summary = (
        f"configured {number(configured)}, best {number(best)}, suggested "
        f"{number(result.suggested)}, from {len(scores)} runs of {steps} steps"
    )
    if not result.lowers_loss:
        result.summary += "; no rate lowers the loss much"
    result.findings += _judge_rate(result, runs, constant, subject.optimizer)


def _out_of_time(result: RangeTest, detail: str) -> Skip:
    """The best of the rates so far is not the best, so nothing is judged against it."""
    result.is_cut_short = True
    return Skip(f"time ran out before the best rate was found: {detail}. Raise max_seconds")


def _affordable_steps(subject: Subject, seconds: float, result: RangeTest) -> int:
    starts: list[float] = []

    def is_timed() -> bool:
        starts.append(time.monotonic())
        return len(starts) == 4

    _train(subject, 0.0, repeated(subject.usable_batches, 4), math.inf, is_timed)
    one_step = min((b - a for a, b in pairwise(starts)), default=0.0)
    if one_step * _FEWEST_STEPS * (1 + _FEWEST_RUNS) > seconds:
        raise _out_of_time(result, f"a step takes {number(one_step)} s")
    fitting = seconds / max(one_step * _USUAL_RUNS, 1e-9)
    return int(min(max(fitting, _FEWEST_STEPS), _STEPS))


def _train(
    subject: Subject, rate: float, batches: list[Any], limit: float, is_late: Callable[[], bool]
) -> list[float] | None:
    """The losses up to the first that is out of bounds. None if time runs out."""
    losses: list[float] = []
    with subject.trial() as trial:
        optimizer = optimizer_for(trial.copies, subject.optimizer, rate)
        for batch in batches:
            if is_late():
                return None
            try:
                loss = trial.step(optimizer, batch)
            except Exception as error:
                if not rate or isinstance(error, torch.OutOfMemoryError):
                    raise Skip(f"a training step raised {reason_of(error)}") from None
                break  # Distributions and some losses raise on the numbers of a diverged run.
            if not (math.isfinite(loss) and loss < limit):
                break
            losses.append(loss)
    return losses


def _chosen_rates(rates: Any) -> list[float] | None:
    if rates is None:
        return None
    chosen = list(rates) if isinstance(rates, Iterable) and not isinstance(rates, str) else None
    chosen = chosen and [rate.item() if hasattr(rate, "item") else rate for rate in chosen]
    if chosen is None or not all(isinstance(rate, Real) for rate in chosen):
        raise TypeError(f"rates must be a list of numbers, got {rates!r}")
    if not chosen or not all(0 < rate < math.inf for rate in chosen):
        raise ValueError(f"rates must be one or more finite numbers above 0, got {chosen}")
    return sorted(map(float, chosen))


def _next_rate(
    scores: dict[float, float], configured: float, untrained: float, chosen: list[float] | None
) -> float | None:
    """The most telling come first, in case time runs out. None when the search is over.

    `scores` holds the late loss of each rate so far.
    """
    if configured and configured not in scores:
        return configured
    if chosen is not None:
        return next((rate for rate in chosen if rate not in scores), None)

    def is_new(rate: float) -> bool:
        return all(not 1 / _SAME < rate / tried < _SAME for tried in scores)

    centre = configured or 1e-3
    low, high = min(_ALWAYS[0], centre), max(_ALWAYS[1], centre)
    # Past two rates in a row that diverge, there is nothing to learn.
    rates = sorted(scores)
    if len(rates) > 1 and all(math.isinf(scores[rate]) for rate in rates[-2:]):
        high = rates[-1]
    coarse = [rate for rate in _DECADES if low <= rate <= high and is_new(rate)]
    if coarse:
        return min(coarse, key=lambda rate: abs(math.log(rate / centre)))
    best = min(rates, key=scores.__getitem__)
    lowest_two = sorted(scores.values())[:2]
    below = [rate for rate in _GRID if rate * _SAME <= best][-1:]
    above = [rate for rate in _GRID if rate >= best * _SAME][:1]
    if math.isinf(scores[best]):
        below, above = [rate for rate in _DECADES if rate * _SAME <= best][-1:], []
    elif sum(abs(loss - untrained) <= 1e-3 * abs(untrained) for loss in lowest_two) == 2:
        return None  # No rate helps, and ever smaller ones would only do less.
    return next(filter(is_new, below + above), None)


def _judge_rate(
    test: RangeTest, runs: dict[float, list[float]], constant: float | None, optimizer: Optimizer
) -> list[Finding]:
    """`runs` holds each rate's late losses, and `constant` is the baseline loss."""
    assert test.configured is not None and test.best is not None and test.untrained is not None
    configured, best, untrained = test.configured, test.best, test.untrained
    scores = dict(zip(test.rates, test.losses, strict=True))
    reference = constant if constant is not None and scores[best] < constant else untrained

    def is_clearly_worse(rate: float) -> bool:
        return math.isinf(scores[rate]) or _is_clearly_worse(runs[rate], runs[best], reference)

    if configured > best:
        if is_clearly_worse(configured):
            return [_rate_finding(test, "lr_too_high", "warning", configured)]
        is_worse = scores[configured] - scores[best] > 1e-3 * abs(untrained)
        return [_rate_finding(test, "lr_too_high", "info", configured)] if is_worse else []
    if not test.lowers_loss or (peak := peak_rate(optimizer)) is None:
        return []
    if peak >= _TOO_HIGH_FOR_A_WARM_UP * best:
        nearest = max(rate for rate in scores if rate <= 1.01 * peak)
        is_clear = nearest > best and is_clearly_worse(nearest)
        return [_rate_finding(test, "lr_too_high", "warning", nearest, peak)] if is_clear else []
    share = (untrained - scores.get(configured, untrained)) / (untrained - scores[best])
    is_nearly_done = untrained - scores[best] < 0.05 * abs(reference)
    if is_nearly_done or share > 0.1 or peak > _LOW * best:
        return []
    # The low end of what is customary is slow on a small model, and gets there all the same.
    is_customary = peak >= (9e-5 if {"betas", "alpha"} & optimizer.defaults.keys() else 9e-4)
    is_clear = share < 0.02 and peak <= _FAR_TOO_LOW * best / (10 if is_customary else 1)
    severity = "warning" if is_clear else "info"
    return [_rate_finding(test, "lr_too_low", severity, configured, peak)]


def _is_clearly_worse(own: list[float], best: list[float], reference: float) -> bool:
    """It gives up half of the best rate's gain. Short runs cannot rank rates that are closer."""
    lowest = fmean(best)
    is_far = fmean(own) - lowest > max(0.5 * (reference - lowest), 0.1 * abs(reference))
    worse = sum(mine > other for mine, other in zip(own, best, strict=True))
    return is_far and worse >= 0.9 * len(own)


def _rate_finding(
    test: RangeTest, code: str, severity: str, rate: float, peak: float | None = None
) -> Finding:
    assert test.untrained is not None
    loss = test.losses[test.rates.index(rate)] if rate else test.untrained
    outcome = f"ends at a loss of {number(loss)} (untrained: {number(test.untrained)})"
    outcome = "diverges" if math.isinf(loss) else outcome
    message = f"A short run at the configured rate, {number(rate)}, {outcome}."
    evidence = {"configured": test.configured, "loss": loss, "untrained_loss": test.untrained}
    if peak is not None and peak > 1.01 * (test.configured or 0):
        message = f"The schedule rises to {number(peak)}. A short run at {number(rate)} {outcome}."
        evidence["peak"] = peak
    fix = "Lower the learning rate."
    if test.best is not None and test.suggested is not None:
        message += f" The best rate, {number(test.best)}, reaches {number(min(test.losses))}."
        evidence |= {"best": test.best, "suggested": test.suggested, "best_loss": min(test.losses)}
        fix = f"Try a learning rate of {number(test.suggested)}."
    return Finding(code, severity, message=message, evidence=evidence, fix=fix)
