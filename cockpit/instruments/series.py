"""One number per step, and the marks that show it: points and a moving average."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from cockpit.instruments.axis import LARGEST
from cockpit.instruments.marks import Array, Band, Dash, Line, Mark, Points
from cockpit.instruments.palette import BLUE
from cockpit.text import typeset

_MOST_POINTS = 500
_BUCKETS = 250
FEWEST_TO_AVERAGE = 25
_WINDOW_SHARE = 0.06
_FARTHEST_SHARE = 0.15


@dataclass(frozen=True, eq=False)
class Series:
    """Values at ascending steps.

    Attributes:
        inexact: Whether each value has a method note.
        stderr: The standard error of each value, or NaN.
        log_steps: Whether the steps go on a logarithmic axis, which thinning has to know.
        intervals: A low and a high end for each value, or NaN. None if no value has them.
    """

    steps: Array
    values: Array
    inexact: NDArray[np.bool_]
    stderr: Array
    log_steps: bool = False
    intervals: Array | None = None

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def readout(self) -> str:
        """The last value as text, with its standard error or its interval."""
        if not len(self):
            return ""
        low, high = (np.nan, np.nan) if self.intervals is None else self.intervals[-1]
        if np.isfinite(low) and high == np.inf:
            return f"at least {typeset(low)}"
        if not np.isfinite(self.values[-1]):
            return typeset(self.values[-1])
        if low <= high:
            return f"{typeset(self.values[-1])} ({typeset(low, 2)} to {typeset(high, 2)})"
        error = f" ± {typeset(self.stderr[-1], 2)}" if np.isfinite(self.stderr[-1]) else ""
        return ("≈ " if self.inexact[-1] and not error else "") + typeset(self.values[-1]) + error

    def where(self, chosen: NDArray[np.bool_] | NDArray[np.intp]) -> "Series":
        parts = self.steps[chosen], self.values[chosen], self.inexact[chosen], self.stderr[chosen]
        intervals = None if self.intervals is None else self.intervals[chosen]
        return Series(*parts, self.log_steps, intervals)

    @property
    def is_open(self) -> NDArray[np.bool_]:
        """Whether each value is an infinite one of which a lower bound is known."""
        lows = np.nan if self.intervals is None else self.intervals[:, 0]
        return (self.values == np.inf) & np.isfinite(lows)

    def bounds(self) -> "Series":
        """The lower bounds of the open values."""
        part = self.where(self.is_open)
        return part if part.intervals is None else replace(part, values=part.intervals[:, 0])

    def thinned(self) -> "Series":
        """A few hundred of the values, among them every spike."""
        return self.where(thinned(self.steps, self.values, self.log_steps))

    def averaged(self) -> "Series":
        """The moving average, where there are enough values for one. NaN and ∞ stay in place."""
        usable = np.abs(self.values) <= LARGEST
        if len(self) < FEWEST_TO_AVERAGE or not usable.any():
            return self
        values = self.values.copy()
        values[usable] = moving_average(self.steps[usable], values[usable])
        return replace(self, values=values)

    def marks(self, color: str = BLUE, label: str = "", dash: Dash = "solid") -> list[Mark]:
        """Points under a moving average. Too many points become the band of their extremes."""
        if self.intervals is not None:
            return [*self._errors(color), *self._estimates(color, label, dash)]
        usable = np.abs(self.values) <= LARGEST
        if len(self) < FEWEST_TO_AVERAGE or not usable.any():
            return [*self._errors(color), *self.line(color, label, dash)]
        steps = self.steps[usable]
        average = moving_average(steps, self.values[usable])
        kept = np.append(buckets(steps, 2 * _BUCKETS, self.log_steps), -1)
        trend = Line(steps[kept], average[kept], color=color, label=label, dash=dash)
        if len(self) <= _MOST_POINTS:
            return [*self._errors(color), *self._points(color, 0.4, 2.8), trend]
        extremes = envelope(steps, self.values[usable], self.log_steps)
        band = Band(*extremes, color=color, opacity=0.22, outline=0.7)
        # A band has no way to show values that an axis may be unable to place.
        stray = ~usable | (self.values <= 0 if np.mean(self.values > 0) > 0.5 else False)
        strays = self.where(stray).thinned()
        dots = Points(strays.steps, strays.values, color=color, opacity=0.3, size=1.5)
        return [*self._errors(color), band, dots, trend]

    def line(self, color: str = BLUE, label: str = "", dash: Dash = "solid") -> list[Mark]:
        """The values joined as they are, with a dot on each where they are few."""
        kept = self.thinned()
        line = Line(kept.steps, kept.values, color=color, label=label, dash=dash)
        return [line, *self._points(color, 1.0, 3.4)] if len(self) < FEWEST_TO_AVERAGE else [line]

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

    def _estimates(self, color: str, label: str, dash: Dash) -> list[Mark]:
        """Values with intervals get no average, since some may be mere bounds."""
        kept, bounds = self.thinned(), self.bounds().thinned()
        steps = np.where(kept.is_open, np.nan, kept.steps)
        marks: list[Mark] = [Line(steps, kept.values, color=color, label=label, dash=dash, width=1)]
        if len(self) <= _MOST_POINTS:
            marks += self.where(~self.is_open)._points(color, 1.0, 3.0)
        return [*marks, lower_bounds(bounds.steps, bounds.values, color)] if bounds else marks

    def _errors(self, color: str) -> list[Mark]:
        """A bar for each of a few values, since nothing is known between them. Else a band."""
        if self.intervals is not None:
            (low, high), label = self.intervals.T, "interval"
            known = low <= high
        else:
            known = (np.abs(self.stderr) <= LARGEST) & (np.abs(self.values) <= LARGEST)
            error, label = np.where(known, self.stderr, 0), "standard error"
            low, high = self.values - error, self.values + error
        steps, low, high = self.steps[known], low[known], high[known]
        band = partial(Band, color=color, opacity=0.16, label=label)
        if len(steps) < FEWEST_TO_AVERAGE:
            return [band(*bar, outline=0.7) for bar in zip(steps, low, high, strict=True)]
        starts = buckets(steps, _BUCKETS, self.log_steps)
        return [band(steps[starts], _extremes(low, starts)[0], _extremes(high, starts)[1])]


def lower_bounds(steps: Array, bounds: Array, color: str) -> Points:
    return Points(steps, bounds, color=color, symbol="up", size=4.5, label="at least")


def thinned(steps: Array, values: Array, log_steps: bool) -> NDArray[np.intp]:
    """Of many values, the indices of the ends, and of each bucket's extremes and first NaN."""
    if len(steps) <= _MOST_POINTS:
        return np.arange(len(steps))
    kept = [0, len(steps) - 1]
    starts = buckets(steps, _BUCKETS, log_steps)
    for start, part in zip(starts, np.split(values, starts[1:]), strict=True):
        # An infinite value must not take the place of a spike.
        usable = np.abs(part) <= LARGEST
        lowest, highest = np.where(usable, part, np.inf), np.where(usable, part, -np.inf)
        found = lowest.argmin(), highest.argmax(), usable.argmin(), np.isnan(part).argmax()
        kept += [start + index for index in found]
    return np.unique(kept)


def envelope(steps: Array, values: Array, log_steps: bool) -> tuple[Array, Array, Array]:
    """The centre of each bucket, with its lowest and its highest value."""
    # Several values may share a step, and then a bucket.
    starts = np.unique(np.searchsorted(steps, steps[buckets(steps, _BUCKETS, log_steps)]))
    centres = steps[(starts + np.append(starts, len(steps))[1:] - 1) // 2]
    return centres, *_extremes(values, starts)


def buckets(steps: Array, count: int, log_steps: bool) -> NDArray[np.intp]:
    """The index at which each occupied one of `count` equal stretches of the step axis starts."""
    if len(steps) <= count:
        return np.arange(len(steps))
    positions = np.sign(steps) * np.log1p(np.abs(steps)) if log_steps else steps
    borders = np.linspace(positions[0], positions[-1], count, endpoint=False)
    return np.unique(np.searchsorted(positions, borders))


def moving_average(steps: Array, values: Array) -> Array:
    """A centred average, taken on a logarithmic scale so that one spike does not lift it.

    The window narrows towards the start, where training changes fastest. The average stays within
    the values seen so far, or a divergence would seem to begin before it did. It reaches across
    no long gap in the steps.
    """
    size = float(np.median(np.abs(values)))
    size = size if size > 1 / LARGEST else 1.0
    is_positive = bool((values > 0).all())
    compressed = np.log(values) if is_positive else np.arcsinh(values / size)
    index = np.arange(len(values))
    reach = np.minimum(index // 2, max(2, round(_WINDOW_SHARE / 2 * len(values))))
    farthest = _FARTHEST_SHARE * np.ptp(steps)
    first = np.maximum(index - reach, np.searchsorted(steps, steps - farthest))
    stop = np.minimum(index + reach + 1, np.searchsorted(steps, steps + farthest, side="right"))
    sums = np.append(0.0, np.cumsum(compressed))
    means = (sums[stop] - sums[first]) / (stop - first)
    average = np.exp(means) if is_positive else size * np.sinh(means)
    return np.clip(average, np.minimum.accumulate(values), np.maximum.accumulate(values))


def _extremes(values: Array, starts: NDArray[np.intp]) -> tuple[Array, Array]:
    return np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
