"""One number per step, and the marks that show it: points and a moving average."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cockpit.instruments.axis import LARGEST
from cockpit.instruments.labels import number
from cockpit.instruments.marks import Array, Band, Dash, Line, Mark, Points
from cockpit.instruments.palette import BLUE

_MOST_POINTS = 500
_BUCKETS = 250
_FEWEST_TO_AVERAGE = 25
_WINDOW_SHARE = 0.06


@dataclass(frozen=True, eq=False)
class Series:
    """Values at ascending steps.

    Attributes:
        inexact: Whether each value has a method note.
        stderr: The standard error of each value, or NaN.
        log_steps: Whether the steps go on a logarithmic axis, which thinning has to know.
    """

    steps: Array
    values: Array
    inexact: NDArray[np.bool_]
    stderr: Array
    log_steps: bool = False

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def readout(self) -> str:
        """The last value as text, with its standard error."""
        if not len(self):
            return ""
        if not np.isfinite(self.values[-1]):
            return number(self.values[-1])
        error = f" ± {number(self.stderr[-1], 2)}" if np.isfinite(self.stderr[-1]) else ""
        return ("≈ " if self.inexact[-1] and not error else "") + number(self.values[-1]) + error

    def where(self, chosen: NDArray[np.bool_]) -> "Series":
        steps, values = self.steps[chosen], self.values[chosen]
        return Series(steps, values, self.inexact[chosen], self.stderr[chosen], self.log_steps)

    def averaged(self) -> "Series":
        """The moving average, where there are enough values for one. NaN and ∞ stay in place."""
        usable = np.abs(self.values) <= LARGEST
        if len(self) < _FEWEST_TO_AVERAGE or not usable.any():
            return self
        values = self.values.copy()
        values[usable] = moving_average(values[usable])
        return replace(self, values=values)

    def marks(self, color: str = BLUE, label: str = "", dash: Dash = "solid") -> list[Mark]:
        """Points under a moving average. Too many points become the band of their extremes."""
        usable = np.abs(self.values) <= LARGEST
        if len(self) < _FEWEST_TO_AVERAGE or not usable.any():
            return [*self._errors(color), *self.line(color, label, dash)]
        steps, average = self.steps[usable], moving_average(self.values[usable])
        kept = np.append(buckets(steps, 2 * _BUCKETS, self.log_steps), -1)
        trend = Line(steps[kept], average[kept], color=color, label=label, dash=dash)
        if len(self) <= _MOST_POINTS:
            return [*self._errors(color), *self._points(color, 0.4, 2.8), trend]
        starts = buckets(steps, _BUCKETS, self.log_steps)
        low, high = _extremes(self.values[usable], starts)
        centres = steps[(starts + np.append(starts[1:], len(steps)) - 1) // 2]
        envelope = Band(centres, low, high, color=color, opacity=0.22, outline=0.5)
        # A band has no way to show values that an axis may be unable to place.
        stray = ~usable | (self.values <= 0 if np.mean(self.values > 0) > 0.5 else False)
        strays = self._thinned(np.flatnonzero(stray))
        dots = Points(self.steps[strays], self.values[strays], color=color, opacity=0.3, size=1.5)
        return [*self._errors(color), envelope, dots, trend]

    def line(self, color: str = BLUE, label: str = "", dash: Dash = "solid") -> list[Mark]:
        """The values joined as they are, with a dot on each where they are few."""
        kept = self._thinned(np.arange(len(self)))
        line = Line(self.steps[kept], self.values[kept], color=color, label=label, dash=dash)
        return [line, *self._points(color, 1.0, 3.4)] if len(self) < _FEWEST_TO_AVERAGE else [line]

    def _points(self, color: str, opacity: float, size: float) -> list[Mark]:
        return [
            Points(
                self.steps[chosen],
                self.values[chosen],
                color=color,
                opacity=max(opacity, 0.6) if hollow else opacity,
                size=size + 0.4 * hollow,
                hollow=hollow,
            )
            for hollow, chosen in ((False, ~self.inexact), (True, self.inexact))
            if chosen.any()
        ]

    def _errors(self, color: str) -> list[Mark]:
        known = np.flatnonzero((np.abs(self.stderr) <= LARGEST) & (np.abs(self.values) <= LARGEST))
        if not known.size:
            return []
        steps, values, error = self.steps[known], self.values[known], self.stderr[known]
        starts = buckets(steps, _BUCKETS, self.log_steps)
        low, high = _extremes(values - error, starts)[0], _extremes(values + error, starts)[1]
        return [Band(steps[starts], low, high, color=color, opacity=0.16, label="standard error")]

    def _thinned(self, indices: NDArray[np.intp]) -> NDArray[np.intp]:
        """Of many indices, those at the ends, the extremes and the first NaN of each bucket."""
        if len(indices) <= _MOST_POINTS:
            return indices
        kept = [indices[0], indices[-1]]
        for bucket in np.split(indices, buckets(self.steps[indices], _BUCKETS, self.log_steps)[1:]):
            values = self.values[bucket]
            is_nan = np.isnan(values)
            lowest = np.where(is_nan, np.inf, values).argmin()
            highest = np.where(is_nan, -np.inf, values).argmax()
            kept += [bucket[lowest], bucket[highest], bucket[is_nan.argmax()]]
        return np.unique(kept)


def buckets(steps: Array, count: int, log_steps: bool) -> NDArray[np.intp]:
    """The index at which each occupied one of `count` equal stretches of the step axis starts."""
    if len(steps) <= count:
        return np.arange(len(steps))
    positions = np.sign(steps) * np.log1p(np.abs(steps)) if log_steps else steps
    borders = np.linspace(positions[0], positions[-1], count, endpoint=False)
    return np.unique(np.searchsorted(positions, borders))


def moving_average(values: Array) -> Array:
    """A centred average, taken on a logarithmic scale so that one spike does not lift it.

    The window narrows towards the start, where training changes fastest. The average stays within
    the values seen so far, or a divergence would seem to begin before it did.
    """
    size = float(np.median(np.abs(values)))
    size = size if size > 1 / LARGEST else 1.0
    is_positive = bool((values > 0).all())
    compressed = np.log(values) if is_positive else np.arcsinh(values / size)
    index = np.arange(len(values))
    reach = np.minimum(index // 2, max(2, round(_WINDOW_SHARE / 2 * len(values))))
    first, stop = index - reach, np.minimum(index + reach + 1, len(values))
    sums = np.append(0.0, np.cumsum(compressed))
    means = (sums[stop] - sums[first]) / (stop - first)
    average = np.exp(means) if is_positive else size * np.sinh(means)
    return np.clip(average, np.minimum.accumulate(values), np.maximum.accumulate(values))


def _extremes(values: Array, starts: NDArray[np.intp]) -> tuple[Array, Array]:
    return np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
