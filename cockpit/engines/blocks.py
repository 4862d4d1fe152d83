"""The per-sample gradients of one parameter, in whichever form is cheapest to hold.

A block stands for a matrix with a row per sample and a column per element of the parameter.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, reduce
from itertools import combinations_with_replacement
from typing import NamedTuple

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


# From this size on, forming a row costs more in memory traffic than the factors' products do.
_LARGE = 2**22


class OuterProduct(NamedTuple):
    """Σₜ left[n, t] ⊗ right[n, t]. An integer `left`, shape (B, T), stands for one-hot vectors."""

    left: Tensor
    right: Tensor

    @property
    def is_lookup(self) -> bool:
        return self.left.ndim == 2

    def left_at(self, rows: Tensor) -> Tensor:
        """Entries (B, K) of each left vector, shape (B, T, K)."""
        if self.is_lookup:
            return (self.left[:, :, None] == rows[:, None]).to(wide(self.right[:0]).dtype)
        return _entries(self.left, rows)

    def overlap(self, other: "OuterProduct") -> Tensor:
        """Each sample's inner product of the two matrices, from their T x T Gram matrices."""
        if other.is_lookup:
            lefts = self.left_at(other.left)
        elif self.is_lookup:
            lefts = other.left_at(self.left).mT
        else:
            lefts = wide(self.left) @ wide(other.left).mT
        return (lefts * (wide(self.right) @ wide(other.right).mT)).sum((1, 2))

    def project(self, matrix: Tensor) -> Tensor:
        right = wide(self.right)
        if self.is_lookup:
            return (matrix[self.left] * right).sum((1, 2))
        left, matrix = wide(self.left), matrix.to(right.dtype)
        if len(matrix) >= matrix.shape[1]:
            return (left @ matrix).mul_(right).sum((1, 2))
        return (right @ matrix.T).mul_(left).sum((1, 2))


def _entries(vectors: Tensor, places: Tensor) -> Tensor:
    return wide(vectors.gather(2, places[:, None].expand(-1, vectors.shape[1], -1)))


class Factored(Piece):
    """Row n is a sum of terms: one for a linear layer or an embedding, more if they are shared."""

    def __init__(self, terms: Sequence[OuterProduct], height: int) -> None:
        self.terms, self.shape = list(terms), (height, terms[0].right.shape[-1])
        self.count, self.size = len(terms[0].left), math.prod(self.shape)
        self._is_rank_one = len(terms) == 1 and terms[0].left.shape[1:] == (1, height)

    def rows(self, which: slice) -> Tensor:
        found = None
        for term in sorted(self.terms, key=lambda term: term.is_lookup):
            left, right = term.left[which], wide(term.right[which])
            if not term.is_lookup:
                factors = wide(left).mT, right
                found = torch.bmm(*factors) if found is None else found.baddbmm_(*factors)
            else:
                found = right.new_zeros(len(left), *self.shape) if found is None else found
                found.scatter_add_(1, left[..., None].expand_as(right), right)
        assert found is not None
        return found.flatten(1)

    def pieces(self, as_rows: bool) -> Iterator[tuple[slice, Piece]]:
        length = sum(term.right.shape[1] for term in self.terms)
        sparse = all(term.is_lookup for term in self.terms)
        if self._is_rank_one:
            return RankOne(self, None).pieces(as_rows)
        if not as_rows and (sparse or self.size >= _LARGE) and 4 * length**2 <= self.size:
            return super().pieces(as_rows)
        return self.dense_pieces()

    def project(self, direction: Tensor) -> Tensor:
        return reduce(torch.add, (term.project(direction.view(self.shape)) for term in self.terms))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        def joined(term: OuterProduct) -> OuterProduct:
            right = wide(term.right)
            weighted = right * weights.to(right)[:, None, None]
            return OuterProduct(term.left.flatten(0, 1)[None], weighted.flatten(0, 1)[None])

        return Factored([joined(term) for term in self.terms], self.shape[0]).rows(slice(1))[0]

    def squared_norms(self) -> Tensor:
        pairs = combinations_with_replacement(self.terms, 2)
        return reduce(torch.add, (a.overlap(b) * (1 if a is b else 2) for a, b in pairs))

    def draw(self, count: int, phase: float) -> Drawn:
        # Single samples would all get the same places, so they take one of several patterns.
        pattern = int(phase * max(1, 32 // self.count))
        shape, device = (self.count, math.ceil(count / self.count)), self.terms[0].right.device
        i, j = _scatter(shape, self.shape, pattern, device)
        parts = ((term.left_at(i) * _entries(term.right, j)).sum(1) for term in self.terms)
        return reduce(torch.add, parts).flatten(), lambda: (i * self.shape[1] + j).flatten()

    def transposed(self, shape: Sequence[int]) -> Block:
        if tuple(shape) != self.shape or any(term.is_lookup for term in self.terms):
            return super().transposed(shape)
        return Factored([OuterProduct(right, left) for left, right in self.terms], self.shape[1])

    def shifted(self, offset: Tensor) -> Block:
        return RankOne(self, offset) if self._is_rank_one else super().shifted(offset)


class RankOne(Computed, Piece):
    """Row n is left[n] ⊗ right[n] + offset, as for a linear layer on vectors."""

    def __init__(self, outer: Factored, offset: Tensor | None) -> None:
        self.left, self.right = (wide(factor[:, 0]) for factor in outer.terms[0])
        whole = outer if offset is None else Block.shifted(outer, offset)
        super().__init__(outer.count, outer.size, whole.rows, whole.project)
        self.offset, self._outer = offset, outer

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

    def draw(self, count: int, phase: float) -> Drawn:
        values, columns = self._outer.draw(count, phase)
        return values if self.offset is None else values + self.offset[columns()], columns


@lru_cache(maxsize=64)
def _scatter(
    shape: tuple[int, int], matrix: tuple[int, int], pattern: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Random places in a matrix, for each sample. Drawing them takes longer than using them."""
    generator = torch.Generator().manual_seed(math.prod(matrix) + pattern)
    i, j = (torch.randint(length, shape, generator=generator) for length in matrix)
    return i.to(device), j.to(device)


def outer(left: Tensor, right: Tensor) -> Factored:
    """Row n is Σₜ left[n, t] ⊗ right[n, t]."""
    return Factored([OuterProduct(left, right)], left.shape[-1])


def zero_block(count: int, like: Tensor) -> Block:
    """For a parameter that these samples do not reach."""
    height = len(like) if like.ndim else 1
    return outer(*(like.new_zeros(count, 1, n) for n in (height, like.numel() // height)))


def added(blocks: Sequence[Block]) -> Block:
    """The uses of one parameter add up before any norm is taken."""
    first = blocks[0]
    if len(blocks) == 1:
        return first
    factored = [block for block in blocks if isinstance(block, Factored)]
    if len(factored) < len(blocks) or len({block.shape for block in factored}) > 1:
        return Computed(
            first.count,
            first.size,
            lambda which: reduce(torch.add, (block.rows(which) for block in blocks)),
            lambda direction: reduce(torch.add, (block.project(direction) for block in blocks)),
        )
    # A recurrent layer uses its weights once per time step: those uses become one sequence.
    terms = [term for block in factored for term in block.terms]
    kinds = ([term for term in terms if term.is_lookup == kind] for kind in (False, True))
    return Factored([_concatenated(alike) for alike in kinds if alike], factored[0].shape[0])


def _concatenated(terms: list[OuterProduct]) -> OuterProduct:
    if len(terms) == 1:
        return terms[0]
    return OuterProduct(*(torch.cat(factors, 1) for factors in zip(*terms, strict=True)))
