"""Tell a spike from the ordinary scatter of the loss and the gradient norm.

The thresholds were set on the tuning runs of `benchmarks.spikes`.
"""

import math
from collections import deque
from statistics import median
from typing import NamedTuple

# A rise must exceed the largest of the recent ones, their deviation, and the first losses by these.
_OVER_LARGEST, _DEVIATIONS, _OF_THE_START = 1.55, 5.0, 0.03
_OVER_ANY_NORM = 6.0
_RISES_KEPT, _RISES_FOR_SCATTER, _FEWEST_RISES = 256, 64, 16
_LEVEL_STEPS, _BETWEEN_REVIEWS = 16, 8
# A spike may take some steps to build up, which must not raise its own threshold.
_LAG = 4
_CALM_STEPS, _LONGEST_SPIKE = 12, 24


class Jump(NamedTuple):
    """A step beyond the threshold.

    Attributes:
        size: How many times the threshold.
        in_loss: False if only the gradient norm has jumped.
        follows: Whether the step before was beyond it too.
        is_aftermath: Whether any of the last dozen was.
    """

    size: float
    in_loss: bool
    follows: bool
    is_aftermath: bool


class Detector:
    """A rise is a loss less the usual one. It is a spike if no recent rise came near it.

    That assumes no distribution, since the losses of batches have long tails.

    Attributes:
        usual_loss: The median of the last steps without a spike. `usual_norm` likewise.
        start: That of the first steps.
    """

    def __init__(self) -> None:
        self.usual_loss = self.usual_norm = self.start = math.nan
        self._levels = deque[tuple[float, float, int]](maxlen=_LEVEL_STEPS + _LAG)
        self._rises = deque[float](maxlen=_RISES_KEPT)
        self._threshold, self._largest_norm, self._norm_threshold = math.inf, 0.0, math.inf
        self._usual_size, self._steps, self._high, self._calm = 1.0, 0, 0, _CALM_STEPS

    @property
    def is_calm(self) -> bool:
        return self._calm >= _CALM_STEPS

    def is_high(self, loss: float) -> bool:
        return loss - self.usual_loss > self._threshold

    def judge(self, loss: float, norm: float, size: int, least: float = 0.0) -> Jump | None:
        """Take in a step whose inputs have this `size`. A rise below `least` is no spike."""
        # The last batch of an epoch may be small, and then scatters more.
        rise = (loss - self.usual_loss) * (
            min(size / self._usual_size, 1) if size and self._usual_size else 1
        ) ** 0.5
        by_loss = rise / max(self._threshold, least, 1e-300) if math.isfinite(rise) else 0.0
        by_norm = norm / self._norm_threshold if math.isfinite(norm) else 0.0
        if max(by_loss, by_norm) <= 1:
            self._add(loss, rise, norm, size)
            return None
        jump = Jump(
            by_loss if by_loss > 1 else by_norm, by_loss > 1, not self._calm, not self.is_calm
        )
        for _ in range(min(_LAG, len(self._rises)) if self.is_calm else 0):
            self._rises.pop()
        self._high, self._calm = self._high + 1, 0
        if self._high >= _LONGEST_SPIKE:  # This is the new level.
            self._levels.clear()
            self._rises.clear()
            self.usual_loss, self._threshold, self._norm_threshold = math.nan, math.inf, math.inf
        return jump

    def _add(self, loss: float, rise: float, norm: float, size: int) -> None:
        if self.is_calm and math.isfinite(rise):
            self._rises.append(rise)
        self._levels.append((loss, norm if math.isfinite(norm) else 0.0, size))
        self._steps, self._calm, self._high = (
            self._steps + 1,
            self._calm + 1,
            max(self._high - 1, 0),
        )
        if self._steps % _BETWEEN_REVIEWS == 0 and len(self._levels) > _LAG:
            self._review()

    def _review(self) -> None:
        losses, norms, sizes = zip(*list(self._levels)[:-_LAG], strict=True)
        self.usual_loss, self.usual_norm, self._usual_size = map(median, (losses, norms, sizes))
        self._largest_norm = max(self._largest_norm, *norms)
        rises = list(self._rises)[:-_LAG]
        if len(rises) < _FEWEST_RISES:
            return
        if math.isnan(self.start):
            self.start = self.usual_loss
        # From neighbours, so that the steep fall at the start does not pass for scatter.
        recent = rises[-max(min(_RISES_FOR_SCATTER, len(rises) // 2), _FEWEST_RISES) :]
        deviation = math.dist(recent[1:], recent[:-1]) / (2 * len(recent) - 2) ** 0.5
        scatter = max(_OVER_LARGEST * max(rises), _DEVIATIONS * deviation) * (1 + 6 / len(rises))
        self._threshold = max(scatter, _OF_THE_START * max(abs(self.start), abs(self.usual_loss)))
        self._norm_threshold = _OVER_ANY_NORM * self._largest_norm or math.inf
