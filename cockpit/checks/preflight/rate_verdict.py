"""Whether the range test shows the configured rate to be wrong."""

import math
from statistics import fmean
from typing import TYPE_CHECKING

from torch.optim import Optimizer

from cockpit.checks.preflight.result import number
from cockpit.checks.preflight.schedules import peak_rate
from cockpit.diagnosis.finding import Finding

if TYPE_CHECKING:
    from cockpit.checks.preflight.range_test import RangeTest

# In multiples of the best rate. Sound programs run at a few hundredths of it, and a warm-up
# permits several times as much.
_LOW, _FAR_TOO_LOW, _TOO_HIGH_FOR_A_WARM_UP = 1 / 30, 1 / 900, 29


def judge_rate(
    test: "RangeTest",
    runs: dict[float, list[float]],
    constant: float | None,
    optimizer: Optimizer,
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
            return [rate_finding(test, "lr_too_high", "warning", configured)]
        is_worse = scores[configured] - scores[best] > 1e-3 * abs(untrained)
        return [rate_finding(test, "lr_too_high", "info", configured)] if is_worse else []
    if not test.lowers_loss or (peak := peak_rate(optimizer)) is None:
        return []
    if peak >= _TOO_HIGH_FOR_A_WARM_UP * best:
        nearest = max(rate for rate in scores if rate <= 1.01 * peak)
        is_clear = nearest > best and is_clearly_worse(nearest)
        return [rate_finding(test, "lr_too_high", "warning", nearest, peak)] if is_clear else []
    share = (untrained - scores.get(configured, untrained)) / (untrained - scores[best])
    is_nearly_done = untrained - scores[best] < 0.05 * abs(reference)
    if is_nearly_done or share > 0.1 or peak > _LOW * best:
        return []
    # The low end of what is customary is slow on a small model, and gets there all the same.
    is_customary = peak >= (9e-5 if {"betas", "alpha"} & optimizer.defaults.keys() else 9e-4)
    is_clear = share < 0.02 and peak <= _FAR_TOO_LOW * best / (10 if is_customary else 1)
    severity = "warning" if is_clear else "info"
    return [rate_finding(test, "lr_too_low", severity, configured, peak)]


def _is_clearly_worse(own: list[float], best: list[float], reference: float) -> bool:
    """It gives up half of the best rate's gain. Short runs cannot rank rates that are closer."""
    lowest = fmean(best)
    is_far = fmean(own) - lowest > max(0.5 * (reference - lowest), 0.1 * abs(reference))
    worse = sum(mine > other for mine, other in zip(own, best, strict=True))
    return is_far and worse >= 0.9 * len(own)


def rate_finding(
    test: "RangeTest", code: str, severity: str, rate: float, peak: float | None = None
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
