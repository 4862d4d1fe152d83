"""The quantities and layers in which two runs differ most, late in the steps that they share."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cockpit.comparison import gauges
from cockpit.comparison.gauges import GRADIENTS, WEIGHTS, LayerGauge, layer_norms
from cockpit.instruments import Readings, Series, SeriesInstrument
from cockpit.instruments.axis import LARGEST
from cockpit.instruments.marks import Array
from cockpit.instruments.performance import GRADIENT_NORM

_LATE_SHARE, _FEWEST, _FEWEST_FOR_SCATTER = 0.25, 3, 10
_ERRORS = 4.0
# Factors that count. A weight's norm and its distance have no noise from the batch.
_STEADY, _NOISY, _UNCONFIRMED = 1.25, 1.5, 2.5
# These lie around zero, so their difference counts as the logarithm of a factor.
_SIGNED = ("alpha", "early_stopping")


@dataclass(frozen=True)
class Gap:
    """The medians of a quantity over `steps`, in a run and in its reference.

    Attributes:
        size: The logarithm of the factor between them, or for alpha their difference.
        is_estimate: Some of the values are not exact.
        is_doubtful: There are too few values to know their noise.
    """

    gauge: SeriesInstrument
    value: float
    reference: float
    steps: tuple[int, int]
    size: float
    is_estimate: bool
    is_doubtful: bool

    @property
    def title(self) -> str:
        return self.gauge.title

    @property
    def factor(self) -> float | None:
        """None where a ratio says nothing."""
        has_one = self.value * self.reference > 0 and self.gauge.keys[0] not in _SIGNED
        return self.value / self.reference if has_one else None


def quantity_gaps(own: Sequence[Readings], reference: Sequence[Readings]) -> list[Gap]:
    """Those beyond the noise and the spread of the seeds, the largest first, the doubtful last."""
    whole = [gauges.MINI_BATCH_LOSS, GRADIENT_NORM, gauges.WEIGHT_NORM, gauges.DISTANCE]
    whole += [gauges.UPDATE_SIZE, gauges.ALPHA, *gauges.NOISE, *gauges.CURVATURE]
    return _ranked([*whole, *gauges.users_own(own)], own, reference)


def layer_gaps(own: Sequence[Readings], reference: Sequence[Readings], kind: str) -> list[Gap]:
    """The same for the layers that have one name and one shape in both."""
    unlike = set(unlike_layers(own[0], reference[0]))
    names = [name for name in layer_norms(own[0], kind).layers if name not in unlike]
    return _ranked([LayerGauge(kind, name) for name in names], own, reference)


def unlike_layers(one: Readings, other: Readings) -> list[str]:
    """The tracked layers that only one run has, or that differ in a shape."""
    a, b = ({p["name"]: p["shape"] for p in run.log.meta["parameters"]} for run in (one, other))
    names = [name for name in a | b if a.get(name) != b.get(name)] if a and b else []
    return list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))


def _ranked(
    instruments: Iterable[SeriesInstrument], own: Sequence[Readings], reference: Sequence[Readings]
) -> list[Gap]:
    found = (_gap(gauge, own, reference) for gauge in instruments)
    return sorted(filter(None, found), key=lambda gap: (gap.is_doubtful, -gap.size))


def _gap(
    gauge: SeriesInstrument, own: Sequence[Readings], reference: Sequence[Readings]
) -> Gap | None:
    sides = [[s for run in side if (s := _finite(gauge.series(run)))] for side in (own, reference)]
    if not all(sides) or not (steps := _late_steps([*sides[0], *sides[1]])).size:
        return None
    is_steady = gauge is gauges.DISTANCE or getattr(gauge, "kind", GRADIENTS) == WEIGHTS
    steps = steps[-1:] if is_steady else steps
    a, b = ([np.median(_at(series, steps)) for series in side] for side in sides)
    if min(a) <= max(b) and min(b) <= max(a):
        return None
    value, usual = float(np.median(a)), float(np.median(b))
    scale = _scale(gauge, value, usual)
    size = float(abs(scale(value) - scale(usual)))
    errors = [_scatter(side[0], steps[-1], scale) / math.sqrt(len(steps)) for side in sides]
    is_doubtful = not is_steady and bool(np.isnan(errors).any())
    if is_steady:
        smallest = math.log(_STEADY)
    elif is_doubtful:
        smallest = math.log(_UNCONFIRMED)
    else:
        smallest = max(math.log(_NOISY), _ERRORS * math.hypot(*errors))
    if not size >= smallest:
        return None
    is_estimate = any(s.inexact[s.steps >= steps[0]].any() for side in sides for s in side)
    return Gap(gauge, value, usual, (int(steps[0]), int(steps[-1])), size, is_estimate, is_doubtful)


def _scale(gauge: SeriesInstrument, value: float, usual: float) -> Callable[[Any], Any]:
    """A logarithm, on which a zero or a change of sign is far off, but not infinitely."""
    if gauge.keys[0] in _SIGNED:
        return np.asarray
    unit = min(abs(value), abs(usual)) if value * usual > 0 else max(abs(value), abs(usual))
    return lambda values: np.arcsinh(values / unit * 100)


def _scatter(series: Series, until: float, scale: Callable[[Any], Any]) -> float:
    """The standard deviation of one late value. NaN where there are too few to tell."""
    values = series.values[series.steps <= until]
    if len(values) < _FEWEST_FOR_SCATTER:
        return math.nan
    late = values[-max(_FEWEST_FOR_SCATTER, len(values) // 4) :]
    return float(np.sqrt(np.mean(np.diff(scale(late)) ** 2) / 2))


def _finite(series: Series) -> Series:
    return series.where(np.abs(series.values) <= LARGEST)


def _late_steps(every: Sequence[Series]) -> Array:
    """Those of the sparsest run, so that only the denser ones are interpolated."""
    start, end = max(s.steps[0] for s in every), min(s.steps[-1] for s in every)
    if start > end:
        return np.empty(0)
    late = (s.steps[(s.steps >= (start + end) / 2) & (s.steps <= end)] for s in every)
    steps = min(late, key=len)
    latest = steps[steps >= end - _LATE_SHARE * (end - start)]
    return latest if len(latest) >= _FEWEST else steps[-_FEWEST:]


def _at(series: Series, steps: Array) -> Array:
    if (series.values > 0).all():
        return np.exp(np.interp(steps, series.steps, np.log(series.values)))
    return np.interp(steps, series.steps, series.values)
