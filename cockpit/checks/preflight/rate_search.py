"""Which learning rate to try next. The most telling come first, in case time runs out."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

_GRID = [float(f"{digit}e{power}") for power in range(-12, 4) for digit in (1, 3)]
_DECADES = _GRID[::2]
_ALWAYS = (1e-5, 1.0)
# Rates this close count as one.
_SAME = 1.4


def chosen_rates(rates: Any) -> list[float] | None:
    if rates is None:
        return None
    chosen = list(rates) if isinstance(rates, Iterable) and not isinstance(rates, str) else None
    chosen = chosen and [rate.item() if hasattr(rate, "item") else rate for rate in chosen]
    if chosen is None or not all(isinstance(rate, Real) for rate in chosen):
        raise TypeError(f"rates must be a list of numbers, got {rates!r}")
    if not chosen or not all(0 < rate < math.inf for rate in chosen):
        raise ValueError(f"rates must be one or more finite numbers above 0, got {chosen}")
    return sorted(map(float, chosen))


def next_rate(
    scores: dict[float, float], configured: float, untrained: float, chosen: list[float] | None
) -> float | None:
    """`scores` holds the late loss of each rate so far. None when the search is over."""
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
