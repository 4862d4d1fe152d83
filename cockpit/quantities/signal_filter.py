"""What a run's batches tell of λ = B‖G‖² / tr Σ, the signal in a batch's gradient over its noise.

One batch gives tr Σ well and ‖G‖² badly, so a Bayesian filter on a grid of log λ pools batches.
Each step's λ scatters around a level. The level drifts and may jump, so a batch that disagrees
with the past overrules it. `benchmarks/noise_scale.py` checks the constants against brute force.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_CELL = 0.1
_LOG_EDGES = np.arange(math.log(1e-3), math.log(1e9), _CELL)
_GRID = np.exp(_LOG_EDGES[:-1] + _CELL / 2)
# A gradient whose λ may be this small cannot be told from zero.
_FAINTEST = 0.01
# The upper end of λ gives the "at least" that is read most, so it gets most of the risk.
_QUANTILES = (0.01, 0.5, 0.97)
# Standard deviations of log λ: around the level, and of the level while the run grows e-fold.
_SCATTERS = (0.5, 1.0)
_DRIFT = 0.7
# Neighbouring steps err alike, so even the last batch counts as this share of the run ago.
_LEAST_GROWTH = 0.1
_HEAD_START = 20
# Of Student's distribution, whose tails allow for a batch that fits no λ.
_FREEDOM = 30
_HEAVY_TAILS, _MOST_EXCESS = 0.15, 20
# Flat in log λ, the prior would put most of its weight where no batch can see a difference.
_PRIOR = np.tile(np.minimum(_GRID, 1) ** 0.6, (len(_SCATTERS), 1))
_PRIOR /= _PRIOR.sum()


class Shape(NamedTuple):
    """What is free of scale in a batch's noise, and so can be averaged over steps.

    Attributes:
        share: How much of the noise lies along g.
        unevenness: The relative variance of the batch's tr Σ. It nears 1 where one sample has all.
        excess: tr Σ over a typical ‖gₙ‖².
    """

    share: float
    unevenness: float
    excess: float

    def pooled(self, past: "Shape", kept: float) -> "Shape":
        def mixed(now: float, before: float, weight: float) -> float:
            return now + kept * weight * (before - now)

        unevenness = mixed(self.unevenness, past.unevenness, 0.9)
        # Under heavy tails most batches lack the samples that make up tr Σ, and the past has them.
        heaviness = min(0.9, (unevenness / _HEAVY_TAILS) ** 2)
        excess = mixed(self.excess, past.excess, heaviness)
        return Shape(mixed(self.share, past.share, 0.7), unevenness, excess)


class Batch(NamedTuple):
    """One batch. `square` is ‖g‖² over the batch's own tr Σ / B, which is 1 + λ on average."""

    size: int
    square: float
    shape: Shape

    @classmethod
    def of(cls, squared_norms: Array, projections: Array, squared_length: float) -> "Batch | None":
        """From ‖gₙ‖², gₙ·g and ‖g‖². None if the samples do not differ."""
        b = len(squared_norms)
        unit = float(squared_norms.mean() - squared_length) / (b - 1)
        if unit <= 0:
            return None
        norms, along, square = squared_norms / unit, projections / unit, squared_length / unit
        # The jackknife: each gₙ against the sum of the others.
        share = (b * along - norms).var() * b / (max(b - 2, 1) * (b - 1)) ** 2 / max(square, 1)
        # A few samples may well have missed the large ones, so both have a floor.
        share = (min(share, 1) * (b - 2) + 0.25) / (b - 1)
        unevenness = (((norms - 2 * along) / b).var() + 0.5) / (b - 1)
        excess = b / max(np.sort(norms)[int(0.7 * (b - 1))], b / _MOST_EXCESS)
        return cls(b, square, Shape(float(share), float(unevenness), float(excess)))

    def likelihood(self, usual: Shape) -> Array:
        """For each λ. The misfit is Poisson's deviance, which a skewed ‖g‖² does not bias."""
        # The large samples that a batch lacks may add to the noise alone, or to the signal too.
        signals = np.outer([usual.excess / self.shape.excess, 1], _GRID)
        mean, square = 1 + signals, max(self.square, 1e-9)
        deviance = 2 * (square * np.log(square / mean) - square + mean).clip(0)
        # The variance of `square` over its mean. No peak may be narrower than a cell.
        dispersion = 4 * usual.share + signals * _CELL**2 / 4
        student = (1 + deviance / dispersion / _FREEDOM) ** (-(_FREEDOM + 1) / 2)
        either = np.average(student / np.sqrt(dispersion), axis=0, weights=(4, 1))
        return _blurred(either, math.sqrt(max(usual.unevenness, self.shape.unevenness)))


class Belief(NamedTuple):
    """What the batches up to `step` have told.

    Attributes:
        chances: For each scatter and each level of λ.
        size: The B that λ refers to.
    """

    chances: Array
    shape: Shape
    size: int
    step: int


class Estimate(NamedTuple):
    low: float
    value: float
    high: float


def observe(past: Belief | None, batch: Batch, step: int, memory: float) -> tuple[Belief, Estimate]:
    """The belief after `batch`, and the noise scale B / λ at its step.

    Args:
        memory: The weight that the past keeps while the run grows by a tenth.
    """
    chances, shape = _PRIOR, batch.shape
    if past is not None and past.step < step:
        growth = max(math.log((step + _HEAD_START) / (past.step + _HEAD_START)), _LEAST_GROWTH)
        kept = memory ** (growth / math.log(1.1))
        chances = kept * _drifted(past, growth, batch.size) + (1 - kept) * _PRIOR
        shape = shape.pooled(past.shape, kept)
    likelihood = batch.likelihood(shape)
    now = likelihood * np.sum([*map(_blurred, chances, _SCATTERS)], axis=0)
    chances = chances * [_blurred(likelihood, scatter) for scatter in _SCATTERS]
    return Belief(chances / chances.sum(), shape, batch.size, step), _estimate(now, batch)


def _drifted(past: Belief, growth: float, size: int) -> Array:
    # λ is proportional to the size of the batch, which may have changed.
    rows = [np.interp(_GRID * past.size / size, _GRID, row) for row in past.chances]
    drifted = np.stack([_blurred(row, _DRIFT * math.sqrt(growth)) for row in rows])
    return drifted / drifted.sum()


def _estimate(chances: Array, batch: Batch) -> Estimate:
    if batch.square > _GRID[-1] / 10:  # Off the grid: next to no noise.
        return Estimate(0.0, batch.size / batch.square, 100 * batch.size / float(_GRID[-1]))
    below = np.append(0, chances.cumsum()) / chances.sum()
    least, median, most = np.exp(np.interp(_QUANTILES, below, _LOG_EDGES)).tolist()
    if least < _FAINTEST:
        return Estimate(batch.size / most, math.inf, math.inf)
    return Estimate(batch.size / most, batch.size / median, batch.size / least)


def _blurred(values: Array, deviation: float) -> Array:
    """Convolved with a normal distribution of log λ."""
    reach = math.ceil(4 * deviation / _CELL)
    kernel = np.exp(-0.5 * (np.arange(-reach, reach + 1) * _CELL / deviation) ** 2)
    padded = values.take(np.arange(-reach, len(values) + reach), mode="clip")
    return np.convolve(padded, kernel / kernel.sum(), "valid")
