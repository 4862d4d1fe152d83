"""The step at which two runs part: exactly where they start alike, and beyond the noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from cockpit.comparison.gauges import WEIGHTS, layer_norms
from cockpit.instruments import Readings, Series
from cockpit.instruments.axis import LARGEST
from cockpit.instruments.marks import Array
from cockpit.log.vitals import RATE

NAMES = {"loss": "loss", "grad_norm": "gradient norm"}
# A norm is rounded, and an older log has it from another formula.
_ROUNDING = {"loss": 0.0, "grad_norm": 1e-5}
_VISIBLE = 0.01

# Another seed may get to the same place so many times sooner or later.
_SLACK = 1.5
_ERRORS = 3.0
_SMALLEST_GAP = {"loss": 0.03, "grad_norm": 0.6}
_FEWEST_STEPS, _FEWEST_WINDOWS = 5, 3
# Fine windows find a short separation, and coarse ones a small one.
_WINDOWS_IN_A_RUN = (40, 12)


class FirstDifference(NamedTuple):
    """The first step that differs in `vital`, with its two values.

    Attributes:
        same_until: The shared step before it, or None if there is none.
        visible_from: The first step at which they differ by 1%, if there is one.
    """

    vital: str
    step: int
    values: tuple[float, float]
    same_until: int | None
    visible_from: int | None


class Separation(NamedTuple):
    """From `step` on, `vital` lies beyond the noise: to the end, or `until` that step."""

    vital: str
    step: int
    until: int | None
    is_higher: bool


@dataclass(frozen=True)
class Parting:
    """Of a run from its reference.

    Attributes:
        shared: The first and the last step that both have a loss for.
        same_weights: Their layers have the same weight norms at the first of those.
        first_difference: None if the two agree on all shared steps, or share none.
        rates: The first difference in a learning rate.
        separation: None if they stay within the noise, or are too short to tell.
        can_tell: Whether they are long enough for that.
        non_finite: The step from which the loss is not finite, for the run and for its reference.
    """

    shared: tuple[int, int] | None
    same_weights: bool
    is_identical: bool
    first_difference: FirstDifference | None
    rates: FirstDifference | None
    separation: Separation | None
    can_tell: bool
    non_finite: tuple[int | None, int | None]

    @property
    def starts_alike(self) -> bool:
        """Their first loss is the same, as with one seed."""
        first = self.first_difference
        return self.is_identical or (first is not None and _starts_alike(first))

    @property
    def step(self) -> int | None:
        """The exact step for runs that start alike, and else the one beyond the noise."""
        if self.first_difference is not None and self.starts_alike:
            return self.first_difference.step
        ends = [step for step in self.non_finite if step is not None]
        return min([*ends, *([self.separation.step] if self.separation else [])], default=None)


def _starts_alike(first: FirstDifference) -> bool:
    a, b = first.values  # Two kernels may round the same first pass differently.
    return first.same_until is not None or first.vital != "loss" or abs(a - b) <= 1e-6 * abs(b)


def parting(own: Sequence[Readings], reference: Sequence[Readings]) -> Parting:
    """Each side has one run or several seeds. The first of each are compared step by step."""
    a, b = own[0], reference[0]
    losses = a.vital("loss").steps, b.vital("loss").steps
    shared = None
    if all(map(len, losses)):
        start, end = max(steps[0] for steps in losses), min(steps[-1] for steps in losses)
        shared = (int(start), int(end)) if start <= end else None
    first = _earliest([_first_difference(a, b, key, _ROUNDING[key]) for key in NAMES])
    rates = [_first_difference(a, b, key, 1e-6) for key in a.vital_keys if RATE.fullmatch(key)]
    separation, can_tell = None, False
    for vital in NAMES:
        ours, theirs = ([run.vital(vital) for run in side] for side in (own, reference))
        for count in _WINDOWS_IN_A_RUN:
            if separation is None and (windows := _Windows.over(ours, theirs, count)):
                separation, can_tell = windows.separation(vital), True
    is_identical = first is None and bool(np.intersect1d(*losses).size)
    ends = a.non_finite_since("loss"), b.non_finite_since("loss")
    same = shared is not None and _have_the_same_weights(a, b, shared[0])
    return Parting(shared, same, is_identical, first, _earliest(rates), separation, can_tell, ends)


def _have_the_same_weights(a: Readings, b: Readings, step: int) -> bool:
    tables = layer_norms(a, WEIGHTS), layer_norms(b, WEIGHTS)
    one, other = (table.norms[table.steps == step] for table in tables)
    return one.size > 0 and one.shape == other.shape and np.allclose(one, other, 1e-6, 0)


def _earliest(found: Sequence[FirstDifference | None]) -> FirstDifference | None:
    return min(filter(None, found), key=lambda difference: difference.step, default=None)


def _first_difference(
    a: Readings, b: Readings, key: str, rounding: float
) -> FirstDifference | None:
    one, other = a.vital(key), b.vital(key)
    steps, here, there = np.intersect1d(one.steps, other.steps, True, return_indices=True)
    x, y = one.values[here], other.values[there]
    differing, visibly = (
        np.flatnonzero(~np.isclose(x, y, rtol=share, atol=0, equal_nan=True))
        for share in (rounding, _VISIBLE)
    )
    if not differing.size:
        return None
    at = differing[0]
    before = int(steps[at - 1]) if at else None
    visible = int(steps[visibly[0]]) if visibly.size else None
    return FirstDifference(key, int(steps[at]), (float(x[at]), float(y[at])), before, visible)


class _Levels(NamedTuple):
    """By window: the lowest and the highest mean of any seed, and the standard error of one."""

    low: Array
    high: Array
    error: Array


class _Windows:
    """Stretches of steps that grow with the run, since its start changes fastest."""

    def __init__(self, edges: Array, own: list[Series], reference: list[Series]) -> None:
        self._edges, self._first_seeds = edges, (own[0], reference[0])
        self._own, self._reference = self._levels(own), self._levels(reference)
        self._ages = (edges[:-1] + edges[1:]) / 2 - min(s.steps[0] for s in (*own, *reference))

    @classmethod
    def over(cls, own: list[Series], reference: list[Series], count: int) -> "_Windows | None":
        """None where they share too few steps."""
        own, reference = (
            [finite for s in side if (finite := s.where(np.abs(s.values) <= LARGEST))]
            for side in (own, reference)
        )
        if not (own and reference):
            return None
        every = [series.steps for series in (*own, *reference)]
        start, end = max(steps[0] for steps in every), min(steps[-1] for steps in every)
        sparsest = min((steps[(steps >= start) & (steps <= end)] for steps in every), key=len)
        widest, starts, width = len(sparsest) // count, [0], _FEWEST_STEPS
        while starts[-1] + 2 * width <= len(sparsest):
            starts.append(starts[-1] + width)
            width = max(_FEWEST_STEPS, min(starts[-1] // 4, widest))
        if len(starts) < _FEWEST_WINDOWS:
            return None
        return cls(np.append(sparsest[starts], end + 1), own, reference)

    def _levels(self, seeds: list[Series]) -> _Levels:
        table = np.array([self._means(series) for series in seeds])
        return _Levels(table[:, 0].min(0), table[:, 0].max(0), table[:, 1].max(0))

    def _means(self, series: Series) -> tuple[Array, Array]:
        """The noise is read from the steps' successive differences, which a trend hardly enters."""
        parts = np.split(series.values, np.searchsorted(series.steps, self._edges))[1:-1]
        means = [part.mean() if len(part) else np.nan for part in parts]
        errors = [
            np.sqrt(np.mean(np.diff(part) ** 2) / 2 / len(part)) if len(part) > 1 else np.nan
            for part in parts
        ]
        return np.array(means), np.array(errors)

    def separation(self, vital: str) -> Separation | None:
        """The longest stretch over which one run is where the other is not, even a while off."""
        forth = self._beyond(self._own, self._reference, _SMALLEST_GAP[vital])
        back = self._beyond(self._reference, self._own, _SMALLEST_GAP[vital])
        signs = np.sign(forth - back)
        stretches = [list(group) for sign, group in groupby(range(len(signs)), signs.item) if sign]
        windows = max(stretches, key=len, default=[])
        if len(windows) < _FEWEST_WINDOWS:
            return None
        # A noisy window does not end a separation.
        sign, first, last = signs[windows[0]], windows[0], windows[-1]
        is_apart = self._is_apart(sign)
        for before in reversed(np.flatnonzero(signs[:first] == sign).tolist()):
            first = before if is_apart[before:first].all() else first
        while last + 1 < len(signs) and is_apart[last + 1 : last + 3].any():
            last += 1
        until = None if last + 1 == len(signs) else int(self._edges[last + 1]) - 1
        return Separation(vital, self._onset(first, sign), until, bool(sign > 0))

    def _is_apart(self, sign: float) -> np.ndarray:
        own, other = self._own, self._reference
        gap = own.low - other.high if sign > 0 else other.low - own.high
        return gap > np.hypot(own.error, other.error)

    def _beyond(self, one: _Levels, other: _Levels, smallest: float) -> Array:
        """For each window, 1 above all that the other does around that time, and -1 below it."""
        signs, ages = np.zeros(len(self._ages)), self._ages
        for i, age in enumerate(ages):
            near = np.flatnonzero((ages >= age / _SLACK) & (ages <= age * _SLACK))
            low, high = other.low[near].min(), other.high[near].max()
            noise = _ERRORS * np.hypot(one.error[i], np.median(other.error[near]))
            above = one.low[i] - high > max(noise, smallest * min(abs(one.low[i]), abs(high)))
            below = low - one.high[i] > max(noise, smallest * min(abs(one.high[i]), abs(low)))
            signs[i] = int(above) - int(below)
            # The other's future is not known at the end, and may well lead there.
            if age * _SLACK > ages[-1] and signs[i] * (other.low[-1] - other.low[near[0]]) > 0:
                signs[i] = 0
        return signs

    def _onset(self, window: int, sign: float) -> int:
        """The step from which the gaps are nearer to those of the first windows than to none."""
        own, other = self._first_seeds
        start, end = self._edges[max(window - 1, 0)], self._edges[window + _FEWEST_WINDOWS]
        own = own.where((own.steps >= start) & (own.steps < end))
        gaps = sign * (own.values - np.interp(own.steps, other.steps, other.values))
        inside = gaps[own.steps >= self._edges[window]]
        if not (window and inside.size):
            return int(self._edges[window])
        gains = np.cumsum(np.minimum(gaps, (usual := np.median(inside)))[::-1] - usual / 2)[::-1]
        return int(own.steps[gains.argmax()])
