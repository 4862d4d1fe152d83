"""Train a fresh copy at each learning rate, and see which gets furthest."""

import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from cockpit.arguments import whole_number
from cockpit.checks.preflight.baseline import baseline
from cockpit.checks.preflight.optimizers import configured_rate, optimizer_for
from cockpit.checks.preflight.rate_search import chosen_rates, next_rate
from cockpit.checks.preflight.rate_verdict import judge_rate, rate_finding
from cockpit.checks.preflight.result import Result, attempt, number
from cockpit.checks.preflight.sample import repeated
from cockpit.checks.preflight.subject import Subject
from cockpit.errors import Skip, reason_of

if TYPE_CHECKING:
    from cockpit.display.figure import PanelFigure

_STEPS, _FEWEST_STEPS = 40, 12
_USUAL_RUNS, _FEWEST_RUNS = 9, 3
# A run has diverged if its late loss is this many times the untrained one, or the baseline.
_DIVERGED = 4
_HOPELESS = 1e6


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
    """

    name: str = "learning_rate"
    rates: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    untrained: float | None = None
    configured: float | None = None
    best: float | None = None
    suggested: float | None = None

    @property
    def lowers_loss(self) -> bool:
        """Whether the best rate takes a twentieth off the loss. If not, it is best by chance."""
        if self.untrained is None or not self.losses:
            return False
        return self.untrained - min(self.losses) > 0.05 * abs(self.untrained)

    def plot(self, file: str | os.PathLike[str] | None = None) -> "PanelFigure":
        """Draw the curve, which needs no display, and save it if a .png, .pdf or .svg is named."""
        from cockpit.checks.preflight.range_plot import plot_range_test

        return plot_range_test(self, file)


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
    chosen = chosen_rates(rates)
    steps = None if steps is None else whole_number(steps, "steps", 4)
    limits = {"max_grad_norm": max_grad_norm, "max_seconds": max_seconds}
    subject = Subject(model, lossfunc, train_loader, optimizer, None, **limits)
    constant = attempt(Result("baseline"), partial(baseline, subject)).values.get("baseline_loss")
    test = partial(range_test, subject, constant, 1.0, rates=chosen, steps=steps)
    return attempt(RangeTest(), test, subject)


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
    steps = steps or _affordable_steps(subject, time_share * subject.max_seconds)
    late = steps // 4
    batches = repeated(subject.usable_batches, steps)
    untrained = _train(subject, 0.0, batches, math.inf, is_late)
    if untrained is None:
        raise Skip(f"max_seconds leaves no time for three runs of {steps} steps")
    if len(untrained) < steps:
        raise Skip("the loss is not finite, even at a rate of zero")
    result.untrained = start = fmean(untrained[-late:])
    # A loss of unknown kind may be near zero by chance, or below it.
    scale = max(abs(start), 1.0 if constant is None else constant)
    runs: dict[float, list[float]] = {}
    scores: dict[float, float] = {}
    while rate := next_rate(scores, configured, start, rates):
        if (losses := _train(subject, rate, batches, _HOPELESS * scale, is_late)) is None:
            break
        score = fmean(losses[-late:]) if len(losses) == steps else math.inf
        runs[rate] = losses[-late:]
        scores[rate] = score if score <= start + (_DIVERGED - 1) * scale else math.inf
    result.rates = sorted(scores)
    result.losses = [scores[rate] for rate in result.rates]
    is_cut_short = next_rate(scores, configured, start, rates) is not None
    if is_cut_short and len(scores) < _FEWEST_RUNS:
        raise Skip(f"max_seconds leaves no time for three runs of {steps} steps")
    if not any(map(math.isfinite, result.losses)):
        if rates is not None and configured in scores:
            result.findings.append(rate_finding(result, "lr_too_high", "warning", configured))
        raise Skip(f"training diverges at every rate, down to {number(result.rates[0])}")
    result.best = best = min(result.rates, key=scores.__getitem__)
    result.suggested = result.rates[max(result.rates.index(best) - 1, 0)]
    result.values = {"configured": configured, "best": best, "suggested": result.suggested}
    result.summary = (
        f"configured {number(configured)}, best {number(best)}, suggested "
        f"{number(result.suggested)}, from {len(scores)} runs of {steps} steps"
    ) + "; max_seconds ended the search" * is_cut_short
    if not result.lowers_loss:
        result.summary += "; no rate lowers the loss much"
    result.findings += judge_rate(result, runs, constant, subject.optimizer)


def _affordable_steps(subject: Subject, seconds: float) -> int:
    starts: list[float] = []

    def is_timed() -> bool:
        starts.append(time.monotonic())
        return len(starts) == 4

    _train(subject, 0.0, repeated(subject.usable_batches, 4), math.inf, is_timed)
    one_step = min((b - a for a, b in pairwise(starts)), default=0.0)
    if one_step * _FEWEST_STEPS * (1 + _FEWEST_RUNS) > seconds:
        raise Skip(f"a step takes {number(one_step)} s, too long for max_seconds")
    fitting = seconds / max(one_step * _USUAL_RUNS, 1e-9)
    return int(min(max(fitting, _FEWEST_STEPS), _STEPS))


def _train(
    subject: Subject, rate: float, batches: list[Any], limit: float, is_late: Callable[[], bool]
) -> list[float] | None:
    """The losses up to the first that is out of bounds. None if time runs out."""
    losses: list[float] = []
    with subject.trial() as trial:
        optimizer = optimizer_for(trial.twin, subject.optimizer, rate)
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
