"""Learning-rate schedules, as one factor on the base rate for each epoch."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

LrSchedule = Callable[[int], Callable[[int], float]]


def epoch_factors(
    num_epochs: int,
    lr_schedule: LrSchedule | None,
    epochs: Sequence[int] | None,
    factors: Sequence[float] | None,
) -> list[float] | None:
    """From either of DeepOBS's two ways to state a schedule. None if there is no schedule."""
    if epochs is not None or factors is not None:
        if lr_schedule is not None:
            raise ValueError("give lr_schedule or lr_sched_epochs and lr_sched_factors, not both")
        factor_at = _staircase(list(epochs or ()), list(factors or ()))
    elif lr_schedule is None:
        return None
    elif not callable(lr_schedule) or not callable(factor_at := lr_schedule(num_epochs)):
        raise TypeError(
            "lr_schedule takes the number of epochs and returns a function from the epoch to a "
            "factor, like `lambda num_epochs: lambda epoch: 0.95**epoch`"
        )
    return [_checked(factor_at(epoch), epoch) for epoch in range(num_epochs)]


def _staircase(epochs: list[int], factors: list[float]) -> Callable[[int], float]:
    if len(epochs) != len(factors) or epochs != sorted(set(epochs)):
        raise ValueError(
            "lr_sched_epochs must rise and lr_sched_factors must have a factor for each, "
            f"got {epochs} and {factors}"
        )
    return lambda epoch: [1.0, *factors][bisect_right(epochs, epoch)]


def _checked(factor: Any, epoch: int) -> float:
    if not (hasattr(factor, "__float__") and 0 <= float(factor) < math.inf):
        raise ValueError(
            f"the learning-rate schedule gives {factor!r} for epoch {epoch}; "
            "a factor is a finite number, 0 or more"
        )
    return float(factor)
