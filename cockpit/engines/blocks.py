"""The per-sample gradients of one parameter, in whichever form is cheapest to hold.

A block stands for a matrix with a row per sample and a column per element of the parameter.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from cockpit.vectors import wide

# Values formed at a time: few enough to stay in cache while every statistic reads them.
CHUNK = 2**21
# Longer sums of products lose accuracy in float32.
_RUN = 2**17


def chunks(count: int, size: int, limit: int = CHUNK) -> Iterator[slice]:
    step = max(1, limit // max(size, 1))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


# Some of a block's values, and a function that gives their columns.
Drawn = tuple[Tensor, Callable[[], Tensor]]


def products(rows: Tensor, vector: Tensor) -> Tensor:
    parts = zip(rows.split(_RUN, -1), vector.to(rows.dtype).split(_RUN), strict=True)
    return reduce(torch.add, (x @ y for x, y in parts))


class Block:
    count: int  # of samples
    size: int  # of the parameter

    def rows(self, which: slice) -> Tensor:
        """The gradients of some samples, flat and in at least float32."""
        raise NotImplementedError

    def dense_pieces(self) -> Iterator[tuple[slice, "Dense"]]:
        return ((which, Dense(self.rows(which))) for which in chunks(self.count, self.size))

    def pieces(self, as_rows: bool) -> Iterator[tuple[slice, "Piece"]]:
        """Runs of samples to take statistics on. With `as_rows`, `squares` and `peak` are too."""
        return self.dense_pieces()

    def project(self, direction: Tensor) -> Tensor:
        """Each row's product with a flat vector."""
        return torch.cat([piece.project(direction) for _, piece in self.dense_pieces()])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        sums = (weights[w].to(piece.values) @ piece.values for w, piece in self.dense_pieces())
        return reduce(Tensor.add_, sums)

    def transposed(self, shape: Sequence[int]) -> "Block":
        """Each row read as a matrix of this shape, and transposed."""
        return Computed(
            self.count,
            self.size,
            lambda which: self.rows(which).view(-1, *shape).mT,
            lambda direction: self.project(direction.view(shape[1], shape[0]).T.flatten()),
        )

    def shifted(self, offset: Tensor) -> "Block":
        """With a flat vector added to every row."""
        return Computed(
            self.count,
            self.size,
            lambda which: self.rows(which) + offset,
            lambda direction: self.project(direction) + products(offset, direction),
        )


class Computed(Block):
    """Rows that are computed on demand, a few at a time.

    Args:
        rows: Gives the gradients of a slice of the samples, with the samples first.
        project: Gives every row's product with a flat vector, if that needs no rows.
    """

    def __init__(
        self,
        count: int,
        size: int,
        rows: Callable[[slice], Tensor],
        project: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.count, self.size = count, size
        self._rows, self._project = rows, project

    def rows(self, which: slice) -> Tensor:
        return wide(self._rows(which)).reshape(-1, self.size)

    def project(self, direction: Tensor) -> Tensor:
        return (self._project or super().project)(direction)


class Piece(Block):
    """A block on which statistics are taken at once."""

    def pieces(self, as_rows: bool) -> Iterator[tuple[slice, "Piece"]]:
        yield slice(0, self.count), self

    def squared_norms(self) -> Tensor:
        raise NotImplementedError

    def squares(self) -> Tensor:
        """The sum of the rows' squares."""
        raise NotImplementedError

    def peak(self) -> Tensor:
        """The largest magnitude."""
        raise NotImplementedError

    def draw(self, count: int, phase: float) -> Drawn:
        """About `count` values from all over the block. `phase` in [0, 1) varies the choice."""
        raise NotImplementedError


class Dense(Piece):
    """Rows that exist."""

    def __init__(self, values: Tensor) -> None:
        self.values = wide(values).reshape(len(values), -1)
        self.count, self.size = self.values.shape

    def rows(self, which: slice) -> Tensor:
        return self.values[which]

    def project(self, direction: Tensor) -> Tensor:
        return products(self.values, direction)

    def squared_norms(self) -> Tensor:
        runs = self.values.split(_RUN, 1)
        return reduce(torch.add, (torch.linalg.vector_norm(run, dim=1).square() for run in runs))

    def squares(self) -> Tensor:
        return self.values.square().sum(0)

    def peak(self) -> Tensor:
        lowest, highest = torch.aminmax(self.values)
        return torch.maximum(-lowest, highest)

    def draw(self, count: int, phase: float) -> Drawn:
        # A stride with no factor in common with a row's length visits all rows and columns evenly.
        stride = max(1, self.values.numel() // count)
        while math.gcd(stride, self.size) != 1:
            stride -= 1
        start, end, device = int(phase * stride), self.values.numel(), self.values.device
        values = self.values.reshape(-1)[start::stride]
        return values, lambda: torch.arange(start, end, stride, device=device) % self.size
