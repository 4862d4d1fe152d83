"""Statistics of a tensor's finite values, in float64 and a piece at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cockpit.checks.contents import stored_values

_PIECE = 2**20


@dataclass(frozen=True, repr=False)
class Moments:
    count: int = 0
    nans: int = 0
    infs: int = 0
    zeros: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None

    @property
    def largest(self) -> float:
        return max(abs(self.min or 0), abs(self.max or 0))

    @property
    def norm(self) -> float:
        return math.hypot(self.mean or 0, self.std or 0) * math.sqrt(
            self.count - self.nans - self.infs
        )


def _pieces(values: Tensor) -> Iterator[Tensor]:
    for piece in values.split(_PIECE):
        piece = piece.cpu() if piece.is_mps else piece  # which has no float64
        yield piece.to(torch.complex128 if piece.is_complex() else torch.float64)


def _finite(piece: Tensor) -> Tensor:
    if not piece.sum().isfinite():  # the mask is slow, and mostly needless
        piece = piece[piece.isfinite()]
    return piece.abs() if piece.is_complex() else piece


def moments(tensor: Tensor) -> Moments:
    """Complex values count by their magnitude. The deviation is that of the population."""
    values, count = stored_values(tensor).reshape(-1), tensor.numel()
    left_out = count - len(values)
    nans, finite, zeros = 0, left_out, left_out
    ends = [0.0] if left_out else []
    for piece in _pieces(values):
        kept = _finite(piece)
        nans += int(piece.isnan().sum()) if len(kept) < len(piece) else 0
        finite += len(kept)
        zeros += len(kept) - int(kept.count_nonzero())
        ends += map(float, kept.aminmax()) if len(kept) else []
    if not finite:
        return Moments(count, nans, count - nans)

    low, high = min(ends), max(ends)
    # A power of two scales without rounding, and keeps squares from overflowing or vanishing.
    unit = math.ldexp(1, max(math.frexp(max(-low, high))[1] - 1, -1000))
    mean = math.fsum(float((_finite(piece) / unit).sum()) for piece in _pieces(values)) / finite
    mean = min(max(mean, low / unit), high / unit)
    squares = left_out * mean**2 + math.fsum(
        float((_finite(piece) / unit - mean).square().sum()) for piece in _pieces(values)
    )
    if not (values.is_floating_point() or values.is_complex()):
        low, high = int(low), int(high)
        if max(-low, high) >= 2**53:  # beyond the whole numbers of float64
            exact = values.cpu().numpy()
            ends = [int(exact.min()), int(exact.max()), *([0] if left_out else [])]
            low, high = min(ends), max(ends)
    deviation = unit * math.sqrt(squares / finite)
    return Moments(count, nans, count - finite - nans, zeros, low, high, unit * mean, deviation)
