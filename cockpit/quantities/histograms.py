"""Histograms of all elements of all per-sample gradients."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cockpit.arguments import whole_number
from cockpit.engines.elements import Counts, Draw, Elements, Peaks
from cockpit.quantities.base import Entries, Quantity
from cockpit.quantities.bins import (
    Range,
    bin_of,
    checked_range,
    edges_of,
    peak_of,
    range_for,
    whole_counts,
)
from cockpit.quantities.step import Step
from cockpit.schedules import Schedule

# With n draws into k bins the expected total variation is at most 0.4 √(k/n).
_DRAWS_PER_BIN = 2100
_FEWEST_DRAWS = 2**19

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
        self._limit = None if exact else max(_FEWEST_DRAWS, _DRAWS_PER_BIN * self._cells)
        self._with_weights = len(bins) == 2
        self._elements = Elements(self._limit or 0, self._with_weights)
        # These two cannot keep the elements, so a first sweep finds the range, a second counts.
        self.needs = (Peaks,) if exact or per_tensor else (self._elements,)

    def _overall(self, step: Step) -> tuple[list, Edges]:
        if self._limit is None:
            edges = self._edges(max(step[Peaks]), step.weights)
            counts = self._count_per_tensor(step, [edges] * len(step.weights))
            return self._listed(torch.stack(list(counts.values())).sum(0)), edges
        draws = step[self._elements]
        edges = self._edges(peak_of(draw.gradients for draw in draws), step.weights)
        return self._listed(sum(self._count(draw, edges) for draw in draws)), edges  # type: ignore[arg-type]

    def _count_per_tensor(self, step: Step, edges: Sequence[Edges]) -> dict[int, Tensor]:
        def count(position: int, draw: Draw) -> Tensor:
            return self._count(draw, edges[position])

        return step[Counts(count, self._limit, self._with_weights)]

    def _edges(self, gradient_peak: float, weights: Sequence[Tensor]) -> Edges:
        ranges: list[Range] = [self._ranges[0] or range_for(gradient_peak)]
        if self._with_weights:
            ranges.append(self._ranges[1] or range_for(peak_of(weights)))
        return [edges_of(limits, bins) for limits, bins in zip(ranges, self._bins, strict=True)]

    def _count(self, draw: Draw, edges: Edges) -> Tensor:
        cells = bin_of(draw.gradients, edges[0])
        if draw.weights is not None:
            cells = cells * self._bins[1] + bin_of(draw.weights, edges[1])
        return torch.bincount(cells, minlength=self._cells).cpu().double() * draw.multiplicity

    def _listed(self, counts: Tensor) -> list:
        return np.reshape(whole_counts(counts), self._bins).tolist()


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
        self._per_tensor = per_tensor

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
        return entries
