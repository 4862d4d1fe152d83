"""The per-sample gradients of one parameter, in whichever form is cheapest to hold.

A block stands for a matrix with a row per sample and a column per element of the parameter.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, reduce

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


class Block:
    """Rows that are computed on demand, a few at a time.

    Args:
        count: The number of samples.
        size: The number of elements in the parameter.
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

    def dense_pieces(self) -> Iterator[tuple[slice, "Dense"]]:
        return ((which, Dense(self.rows(which))) for which in chunks(self.count, self.size))

    def pieces(self) -> Iterator[tuple[slice, "Piece"]]:
        """Runs of samples on which every statistic can be taken."""
        return self.dense_pieces()

    def project(self, direction: Tensor) -> Tensor:
        if self._project is not None:
            return self._project(direction)
        return torch.cat([piece.project(direction) for _, piece in self.dense_pieces()])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        sums = (weights[w].to(piece.values) @ piece.values for w, piece in self.dense_pieces())
        return reduce(Tensor.add_, sums)

    def transposed(self, shape: Sequence[int]) -> "Block":
        """Each row read as a matrix of this shape, and transposed."""
        return Block(
            self.count,
            self.size,
            lambda which: self.rows(which).view(-1, *shape).mT,
            lambda direction: self.project(direction.view(shape[1], shape[0]).T.flatten()),
        )

    def shifted(self, offset: Tensor) -> "Block":
        """With a flat vector added to every row."""
        return Block(
            self.count,
            self.size,
            lambda which: self.rows(which) + offset,
            lambda direction: self.project(direction) + offset @ direction,
        )


class Dense(Block):
    """Rows that exist."""

    def __init__(self, values: Tensor) -> None:
        self.values = wide(values).reshape(len(values), -1)
        super().__init__(*self.values.shape, self.values.__getitem__)  # type: ignore[call-arg]

    def project(self, direction: Tensor) -> Tensor:
        return _products(self.values, direction)

    def squared_norms(self) -> Tensor:
        runs = self.values.split(_RUN, 1)
        return reduce(torch.add, (torch.linalg.vector_norm(run, dim=1).square() for run in runs))

    def squares(self) -> Tensor:
        """The sum of the rows' squares."""
        return self.values.square().sum(0)

    def peak(self) -> Tensor:
        lowest, highest = torch.aminmax(self.values)
        return torch.maximum(-lowest, highest)

    def draw(self, count: int, phase: float) -> tuple[Tensor, Callable[[], Tensor]]:
        """About `count` values from all over the block, and a function that gives their columns.

        A stride with no factor in common with a row's length visits all rows and columns evenly,
        and needs no indices. `phase` in [0, 1) says where to start.
        """
        stride = max(1, self.values.numel() // count)
        while math.gcd(stride, self.size) != 1:
            stride -= 1
        start, end, device = int(phase * stride), self.values.numel(), self.values.device
        values = self.values.reshape(-1)[start::stride]
        return values, lambda: torch.arange(start, end, stride, device=device) % self.size


def _products(rows: Tensor, vector: Tensor) -> Tensor:
    parts = zip(rows.split(_RUN, -1), vector.to(rows.dtype).split(_RUN), strict=True)
    return reduce(torch.add, (x @ y for x, y in parts))


class Outer(Block):
    """Row n is Σₜ left[n, t] ⊗ right[n, t], as in a linear layer on sequences."""

    def __init__(self, left: Tensor, right: Tensor) -> None:
        self.left, self.right = left, right
        self.shape = left.shape[-1], right.shape[-1]
        self.count, self.size = len(left), self.shape[0] * self.shape[1]

    def rows(self, which: slice) -> Tensor:
        return torch.bmm(wide(self.left[which]).mT, wide(self.right[which])).flatten(1)

    def project(self, direction: Tensor) -> Tensor:
        left, right, matrix = wide(self.left), wide(self.right), direction.view(self.shape)
        if self.shape[0] > self.shape[1]:
            return (left @ matrix.to(left.dtype) * right).sum((1, 2))
        return (right @ matrix.T.to(right.dtype) * left).sum((1, 2))

    def transposed(self, shape: Sequence[int]) -> Block:
        if tuple(shape) != self.shape:
            return super().transposed(shape)
        return Outer(self.right, self.left)

    def pieces(self) -> Iterator[tuple[slice, "Piece"]]:
        return self._rank_one().pieces() if self.left.shape[1] == 1 else self.dense_pieces()

    def shifted(self, offset: Tensor) -> Block:
        return self._rank_one(offset) if self.left.shape[1] == 1 else super().shifted(offset)

    def _rank_one(self, offset: Tensor | None = None) -> "RankOne":
        return RankOne(wide(self.left[:, 0]), wide(self.right[:, 0]), offset)


class RankOne(Block):
    """Row n is left[n] ⊗ right[n] + offset. No statistic needs to form it."""

    def __init__(self, left: Tensor, right: Tensor, offset: Tensor | None) -> None:
        self.left, self.right, self.offset = left, right, offset
        self._outer = Outer(left[:, None], right[:, None])
        self.count, self.size = self._outer.count, self._outer.size

    def rows(self, which: slice) -> Tensor:
        rows = self._outer.rows(which)
        return rows if self.offset is None else rows + self.offset

    def pieces(self) -> Iterator[tuple[slice, "Piece"]]:
        yield slice(0, self.count), self

    def project(self, direction: Tensor) -> Tensor:
        found = self._outer.project(direction)
        return found if self.offset is None else found + _products(self.offset, direction)

    def squared_norms(self) -> Tensor:
        found = self.left.square().sum(1) * self.right.square().sum(1)
        if self.offset is None:
            return found
        return found + 2 * self._outer.project(self.offset) + self.offset.square().sum()

    def squares(self) -> Tensor:
        found = (self.left.square().T @ self.right.square()).flatten()
        if self.offset is None:
            return found
        total = (self.left.T @ self.right).flatten()
        return found + self.offset * (2 * total + self.count * self.offset)

    def peak(self) -> Tensor:
        if self.offset is not None:
            return torch.stack([piece.peak() for _, piece in self.dense_pieces()]).max()
        return (self.left.abs().amax(1) * self.right.abs().amax(1)).max()

    def draw(self, count: int, phase: float) -> tuple[Tensor, Callable[[], Tensor]]:
        width = self.right.shape[1]
        shape = self.count, math.ceil(count / self.count)
        # Single samples would all get the same places, so they take one of several patterns.
        pattern = int(phase * max(1, 32 // self.count))
        i, j = _scatter(shape, self.left.shape[1], width, pattern, self.left.device)
        values = (self.left.gather(1, i) * self.right.gather(1, j)).flatten()
        if self.offset is not None:
            values += self.offset[(i * width + j).flatten()]
        return values, lambda: (i * width + j).flatten()


@lru_cache(maxsize=64)
def _scatter(
    shape: tuple[int, int], height: int, width: int, pattern: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Random places in a matrix, for each sample. Drawing them takes longer than using them."""
    generator = torch.Generator().manual_seed(height * width + pattern)
    i, j = (torch.randint(n, shape, generator=generator) for n in (height, width))
    return i.to(device), j.to(device)


Piece = Dense | RankOne


def zero_block(count: int, like: Tensor) -> Outer:
    """For a parameter that these samples do not reach."""
    return Outer(like.new_zeros(count, 1, 1), like.new_zeros(1).expand(count, 1, like.numel()))


def added(blocks: Sequence[Block]) -> Block:
    """The uses of one parameter add up before any norm is taken."""
    first = blocks[0]
    if len(blocks) == 1:
        return first
    outers = [block for block in blocks if isinstance(block, Outer)]
    if len(outers) == len(blocks) and len({outer.shape for outer in outers}) == 1:
        lefts, rights = [outer.left for outer in outers], [outer.right for outer in outers]
        return Outer(torch.cat(lefts, 1), torch.cat(rights, 1))
    return Block(
        first.count,
        first.size,
        lambda which: reduce(torch.add, (block.rows(which) for block in blocks)),
        lambda direction: reduce(torch.add, (block.project(direction) for block in blocks)),
    )
