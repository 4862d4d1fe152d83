"""Histograms of all elements of all per-sample gradients."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cockpit.arguments import whole_number
from cockpit.engines.answers import Need
from cockpit.engines.blocks import chunks, peak_of
from cockpit.engines.needs import EXACT_VALUES, Counts, Draw, Elements, Peaks, exact_values, merged
from cockpit.quantities.base import Entries, Quantity, Step
from cockpit.schedules import Schedule
from cockpit.vectors import floats

Range = tuple[float, float]
_ROUND_NUMBERS = (1, 1.5, 2, 3, 4, 5, 6, 8, 10)
_FEW_VALUES = 2**14
# Values that are compared at a time, so that they stay in cache from one operation to the next.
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


def _condensed(draw: Draw, nearest: float) -> Iterator[Draw]:
    """Draws with the same counts, and far fewer values.

    Nearly all gradients lie between zero and the edges `nearest` to it: only their sign matters.
    """
    gradients, weights, multiplicity = draw
    if not (gradients.is_cpu and gradients.ndim == 2 and len(gradients) > 4 and nearest > 1e-29):
        yield draw
        return
    values, size = gradients.numpy(), gradients.shape[1]
    below, found = np.zeros(size, np.int32), []
    for which in chunks(len(values), max(size, _AT_A_TIME // 255), _AT_A_TIME):
        below += (values[which] < 0).view(np.uint8).sum(0, dtype=np.uint8)  # bytes add up fastest
        is_far = np.abs(values[which]) >= min(nearest * 0.999, 1e30)
        found.append(np.flatnonzero(is_far) + which.start * size)
    places = np.concatenate(found)
    far, columns = values.reshape(-1)[places], places % size
    above = len(values) - below - np.bincount(columns, far >= 0, size)
    for value, counts in ((0.0, above), (-1e-30, below - np.bincount(columns, far < 0, size))):
        each = torch.from_numpy(counts if weights is not None else counts.sum(keepdims=True))
        each = each.double()  # NumPy counts nothing in integers
        yield Draw(gradients.new_full(each.shape, value), weights, each.mul_(multiplicity))
    own = None if weights is None else torch.from_numpy(weights.numpy()[columns])
    yield Draw(torch.from_numpy(far), own, multiplicity)


# n draws miss shares pᵢ by a total variation of 0.4 Σ√pᵢ / √n on average, which is √k at most for
# k bins. Half of the 1% that is promised leaves room for bad luck.
_DRAWS_PER_BIN = (0.4 / 0.005) ** 2
_FEWEST_DRAWS = 2**16

Edges = list[list[float]]


class _Histogram(Quantity):
    """The gradient on the first axis and, if there is a second, the parameter on that."""

    works_on_shards = True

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
        elements = [] if self._exact else [self._elements()]
        return [*elements, Peaks()] if self._exact or self._per_tensor else elements

    def state_dict(self) -> dict[str, Any]:
        return {"draws": self._draws}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._draws = state["draws"]

    def _elements(self) -> Elements:
        """Where all are taken, the weights cost nothing, and both histograms share one need."""
        return Elements(self._draws, self._with_weights or self._draws == EXACT_VALUES)

    def _overall(self, step: Step) -> tuple[list, Edges]:
        if self._exact:
            edges = self._edges(step, max(step[Peaks]), step.weights)
            counts = self._count_per_tensor(step, [edges] * len(step.weights))
            return self._listed(torch.stack(list(counts.values())).sum(0)), edges
        while True:
            drawn = self._draws
            draws = step[self._elements()]
            peak = step.ranks.merge("peak", _peak(draw.gradients for draw in draws), max)
            edges = self._edges(step, peak, step.weights)
            total = self._count(draws, edges)
            step.ranks.total("counts", [total])
            if (size := step.weights.size * step.batch_size) <= exact_values():
                self._draws = EXACT_VALUES
                return self._listed(total), edges
            # Most gradients crowd into a few bins, so far fewer draws do than the worst case needs.
            needed = _DRAWS_PER_BIN * float((total / total.sum()).sqrt().sum()) ** 2
            self._draws = max(_FEWEST_DRAWS, 2 ** math.ceil(math.log2(needed)))
            if drawn >= min(needed / 2, size):
                return self._listed(total), edges

    def _count_per_tensor(self, step: Step, edges: Sequence[Edges]) -> dict[int, Tensor]:
        def count(position: int, draw: Draw) -> Tensor:
            return self._count([draw], edges[position])

        limit = None if self._exact else round(_DRAWS_PER_BIN * self._cells / 2)
        return step[Counts(count, limit, self._with_weights)]

    def _edges(self, step: Step, gradient_peak: float, weights: Sequence[Tensor]) -> Edges:
        ranges: list[Range] = [self._ranges[0] or range_for(gradient_peak)]
        if self._with_weights:
            ranges.append(
                self._ranges[1] or range_for(step.ranks.merge("peak", _peak(weights), max))
            )
        return [edges_of(limits, bins) for limits, bins in zip(ranges, self._bins, strict=True)]

    def _count(self, draws: Iterable[Draw], edges: Edges) -> Tensor:
        own = (draw if self._with_weights else draw._replace(weights=None) for draw in draws)
        nearest = min(abs(edge) for edge in edges[0] if edge)
        parts = merged(part for draw in own for part in _condensed(draw, nearest))
        return reduce(torch.add, (self._count_each(part, edges) for part in parts))

    def _count_each(self, draw: Draw, edges: Edges) -> Tensor:
        cells = bin_of(draw.gradients, edges[0])
        if draw.weights is not None:
            cells = cells.mul_(self._bins[1]).add_(bin_of(draw.weights, edges[1]))
        if isinstance(draw.multiplicity, Tensor):
            return torch.bincount(cells.flatten().cpu(), draw.multiplicity, self._cells)
        counts = torch.bincount(cells.flatten(), minlength=self._cells)
        return counts.cpu().double() * draw.multiplicity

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
            edges = [self._edges(step, peak, [weight]) for peak, weight in pairs]
            for i, counts in self._count_per_tensor(step, edges).items():
                found[f"param_{i}_"] = self._listed(counts), edges[i]
        entries = Entries()
        for prefix, (listed, (x_edges, y_edges)) in found.items():
            entries[f"{prefix}hist_2d"] = listed
            entries[f"{prefix}x_edges"], entries[f"{prefix}y_edges"] = x_edges, y_edges
        small = (w.numel() * step.batch_size <= exact_values() for w in step.weights.outline)
        entries.exact = frozenset(f"param_{i}_hist_2d" for i, fits in enumerate(small) if fits)
        return entries
