"""Histograms of all elements of all per-sample gradients."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cockpit.arguments import whole_number
from cockpit.engines.answers import Need
from cockpit.engines.blocks import chunks, peak_of
from cockpit.engines.needs import EXACT_VALUES, Counts, Draw, Elements, Peaks
from cockpit.quantities.base import Entries, Quantity, Step
from cockpit.schedules import Schedule
from cockpit.vectors import floats

Range = tuple[float, float]
_ROUND_NUMBERS = (1, 1.5, 2, 3, 4, 5, 6, 8, 10)
_FEW_VALUES = 2**14
# Values that are counted at a time, so that they stay in cache from one operation to the next.
_AT_A_TIME = 2**17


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


def _peak(tensors: Iterable[Tensor]) -> float:
    return max(floats(peak_of(tensor) for tensor in tensors if tensor.numel()), default=0.0)


def edges_of(limits: Range, bins: int) -> list[float]:
    # In this form the middle edge of a symmetric range is exactly 0.
    inner = ((limits[0] * (bins - i) + limits[1] * i) / bins for i in range(1, bins))
    return [limits[0], *inner, limits[1]]


def bin_of(values: Tensor, edges: Sequence[float]) -> Tensor:
    """Bins include their left edge. Outliers go to the outer ones."""
    inner = tuple(edges[1:-1])
    if not (values.is_cpu and values.dtype == torch.float32 and values.numel() >= _FEW_VALUES):
        return _search(values, inner)
    # A search per value is slow on a CPU, and the leading bits settle nearly all of them.
    flat = values.reshape(-1)
    leading = (flat + 0).view(torch.int32).bitwise_right_shift_(16)  # −0 + 0 is +0
    bins = _bins_by_leading_bits(inner).index_select(0, leading.add_(2**15))
    unsettled = torch.from_numpy(np.flatnonzero(bins.numpy() < 0))
    bins[unsettled] = _search(flat[unsettled], inner)
    return bins.view(values.shape)


def _search(values: Tensor, inner: tuple[float, ...]) -> Tensor:
    edges = _rounded_up(inner, values.dtype).to(values.device)
    return torch.bucketize(values.contiguous(), edges, right=True, out_int32=True)


@lru_cache(maxsize=64)
def _rounded_up(edges: tuple[float, ...], dtype: torch.dtype) -> Tensor:
    """The first number of this dtype at or above each edge decides exactly as the edge does."""
    exact = torch.tensor(edges, dtype=torch.float64, device="cpu")
    rounded = exact.to(dtype)
    return torch.where(rounded < exact, rounded.nextafter(rounded.new_tensor(math.inf)), rounded)


@lru_cache(maxsize=16)
def _bins_by_leading_bits(inner: tuple[float, ...]) -> Tensor:
    """The bin of all float32 numbers that begin with the same 16 bits, or −1 if they differ."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32, device="cpu") << 16
    first, last = (_search((bits | rest).view(torch.float32), inner) for rest in (0, 0xFFFF))
    return torch.where(first == last, first, -1)


# n draws miss shares pᵢ by a total variation of 0.4 Σ√pᵢ / √n on average, which is √k at most for
# k bins. Half of the 1% that is promised leaves room for bad luck.
_DRAWS_PER_BIN = (0.4 / 0.005) ** 2
_FEWEST_DRAWS = 2**16

Edges = list[list[float]]


class _Histogram(Quantity):
    """The gradient on the first axis and, if there is a second, the parameter on that."""

    def __init__(
        self,
        schedule: Schedule | int | None,
        bins: Sequence[int],
        ranges: Sequence[Sequence[float] | None],
        exact: bool,
        per_tensor: bool = False,
    ) -> None:
        super().__init__(schedule)
        self._bins = [whole_number(count, "bins", 1) for count in bins]
        self._ranges = [checked_range(given) for given in ranges]
        self._cells = int(np.prod(self._bins))
        self._exact, self._per_tensor, self._with_weights = exact, per_tensor, len(bins) == 2
        self._draws = _FEWEST_DRAWS

    @property
    def needs(self) -> Sequence[Need]:  # type: ignore[override]
        # Where the elements are not kept, a first sweep finds the range and a second one counts.
        elements = [] if self._exact else [Elements(self._draws, self._with_weights)]
        return [*elements, Peaks()] if self._exact or self._per_tensor else elements

    def state_dict(self) -> dict[str, Any]:
        return {"draws": self._draws}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._draws = state["draws"]

    def _overall(self, step: Step) -> tuple[list, Edges]:
        if self._exact:
            edges = self._edges(max(step[Peaks]), step.weights)
            counts = self._count_per_tensor(step, [edges] * len(step.weights))
            return self._listed(torch.stack(list(counts.values())).sum(0)), edges
        while True:
            drawn = self._draws
            draws = step[Elements(drawn, self._with_weights)]
            peak = step.ranks.merge("peak", _peak(draw.gradients for draw in draws), max)
            edges = self._edges(peak, step.weights)
            total = reduce(torch.add, (self._count(draw, edges) for draw in draws))
            step.ranks.total("counts", [total])
            # Most gradients crowd into a few bins, so far fewer draws do than the worst case needs.
            needed = _DRAWS_PER_BIN * float((total / total.sum()).sqrt().sum()) ** 2
            self._draws = max(_FEWEST_DRAWS, 2 ** math.ceil(math.log2(needed)))
            has_all = step.weights.size * step.batch_size <= max(EXACT_VALUES, drawn)
            if drawn >= needed / 2 or has_all:
                return self._listed(total), edges

    def _count_per_tensor(self, step: Step, edges: Sequence[Edges]) -> dict[int, Tensor]:
        def count(position: int, draw: Draw) -> Tensor:
            return self._count(draw, edges[position])

        limit = None if self._exact else round(_DRAWS_PER_BIN * self._cells / 2)
        return step[Counts(count, limit, self._with_weights)]

    def _edges(self, gradient_peak: float, weights: Sequence[Tensor]) -> Edges:
        ranges: list[Range] = [self._ranges[0] or range_for(gradient_peak)]
        if self._with_weights:
            ranges.append(self._ranges[1] or range_for(_peak(weights)))
        return [edges_of(limits, bins) for limits, bins in zip(ranges, self._bins, strict=True)]

    def _count(self, draw: Draw, edges: Edges) -> Tensor:
        columns = None if draw.weights is None else bin_of(draw.weights, edges[1])
        rows = torch.atleast_2d(draw.gradients)
        counts = []
        for which in chunks(*rows.shape, limit=_AT_A_TIME):
            cells = bin_of(rows[which], edges[0])
            cells = cells if columns is None else cells.mul_(self._bins[1]).add_(columns)
            if isinstance(draw.multiplicity, Tensor):
                return torch.bincount(cells.flatten().cpu(), draw.multiplicity, self._cells)
            counts.append(torch.bincount(cells.flatten(), minlength=self._cells))
        return reduce(torch.add, counts).cpu().double() * draw.multiplicity

    def _listed(self, counts: Tensor) -> list:
        """Scaled counts as integers with the same total."""
        running = np.rint(np.cumsum(counts.numpy())).astype(np.int64)
        return np.diff(running, prepend=0).reshape(self._bins).tolist()


class GradHist1d(_Histogram):
    """Counts of all elements of all gₙ. Outliers go to the outer bins.

    Args:
        range: (low, high). By default it adapts to each step.
        exact: Never subsample, even beyond 2²² values.
    """

    key = "hist_1d"

    def __init__(
        self,
        schedule: Schedule | int | None = None,
        *,
        bins: int = 100,
        range: Sequence[float] | None = None,
        exact: bool = False,
    ) -> None:
        super().__init__(schedule, [bins], [range], exact)

    def compute(self, step: Step) -> Entries:
        counts, (edges,) = self._overall(step)
        return Entries(hist_1d=counts, edges=edges)


class GradHist2d(_Histogram):
    """Counts of the elements of all gₙ (x) against the value of their parameter (y).

    Args:
        bins: For x and y.
        range: A pair (low, high), or None to adapt, for each of x and y.
        exact: Never subsample, even beyond 2²² values.
        per_tensor: Also log `param_<i>_hist_2d` and its edges for each tracked tensor.
    """

    key = "hist_2d"

    def __init__(
        self,
        schedule: Schedule | int | None = None,
        *,
        bins: int | Sequence[int] = (40, 50),
        range: Sequence[Sequence[float] | None] | None = None,
        exact: bool = False,
        per_tensor: bool = False,
    ) -> None:
        counts, ranges = bins if isinstance(bins, Sequence) else (bins, bins), range or (None, None)
        if len(counts) != 2 or len(ranges) != 2:
            raise ValueError("GradHist2d takes bins and a range for each of its two axes")
        super().__init__(schedule, counts, ranges, exact, per_tensor)

    def compute(self, step: Step) -> Entries:
        found = {"": self._overall(step)}
        if self._per_tensor:
            pairs = zip(step[Peaks], step.weights, strict=True)
            edges = [self._edges(peak, [weight]) for peak, weight in pairs]
            for i, counts in self._count_per_tensor(step, edges).items():
                found[f"param_{i}_"] = self._listed(counts), edges[i]
        entries = Entries()
        for prefix, (listed, (x_edges, y_edges)) in found.items():
            entries[f"{prefix}hist_2d"] = listed
            entries[f"{prefix}x_edges"], entries[f"{prefix}y_edges"] = x_edges, y_edges
        small = (w.numel() * step.batch_size <= EXACT_VALUES for w in step.weights)
        entries.exact = frozenset(f"param_{i}_hist_2d" for i, fits in enumerate(small) if fits)
        return entries
