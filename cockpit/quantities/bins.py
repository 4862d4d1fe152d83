"""Bin edges, and counting into them."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from cockpit.vectors import floats

Range = tuple[float, float]
_ROUND_NUMBERS = (1, 1.5, 2, 3, 4, 5, 6, 8, 10)


def checked_range(given: Sequence[float] | None) -> Range | None:
    if given is None:
        return None
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        raise ValueError(f"a range is a pair (low, high), got {given!r}") from None
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"a range needs finite limits with low < high, got {given!r}")
    return low, high


def range_for(peak: float) -> Range:
    """Symmetric, and ending on a round number, so that it seldom changes between steps."""
    if not 0 < peak < math.inf:
        return -1.0, 1.0
    exponent = math.floor(math.log10(peak))
    limit = next(x for n in _ROUND_NUMBERS if (x := float(f"{n}e{exponent}")) >= peak or n == 10)
    return -limit, limit


def peak_of(tensors: Iterable[Tensor]) -> float:
    return max(floats(tensor.abs().max() for tensor in tensors if tensor.numel()), default=0.0)


def edges_of(limits: Range, bins: int) -> list[float]:
    # In this form the middle edge of a symmetric range is exactly 0.
    inner = ((limits[0] * (bins - i) + limits[1] * i) / bins for i in range(1, bins))
    return [limits[0], *inner, limits[1]]


def bin_of(values: Tensor, edges: Sequence[float]) -> Tensor:
    """Bins include their left edge. Outliers go to the outer ones."""
    exact = torch.tensor(edges[1:-1], dtype=torch.float64)
    # The first number of this dtype at or above each edge decides exactly as the edge does.
    rounded = exact.to(values.dtype)
    rounded = torch.where(rounded < exact, rounded.nextafter(rounded.new_tensor(math.inf)), rounded)
    return torch.bucketize(values.contiguous(), rounded.to(values.device), right=True)


def rough_bin_of(values: Tensor, edges: Sequence[float]) -> Tensor:
    """Several times faster, for estimates: a value within rounding of an edge may cross it."""
    bins = len(edges) - 1
    width = (edges[-1] - edges[0]) / bins
    if not 1e-30 < width < 1e30:
        return bin_of(values, edges)
    # Measured from the edge nearest to zero, so that tiny values keep their side of it.
    origin = min(range(bins + 1), key=lambda i: abs(edges[i]))
    steps = values.sub(edges[origin]).div_(width).floor_()
    return steps.add_(origin).clamp_(0, bins - 1).int()


def whole_counts(counts: Tensor) -> list[int]:
    """Scaled counts as integers with the same total."""
    running = np.rint(np.cumsum(counts.numpy())).astype(np.int64)
    return np.diff(running, prepend=0).tolist()
