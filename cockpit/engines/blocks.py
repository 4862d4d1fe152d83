"""The per-sample gradients of one parameter, in whichever form is cheapest to hold.

A block stands for a matrix with a row per sample and a column per element of the parameter.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial, reduce
from itertools import combinations_with_replacement
from typing import NamedTuple

import torch
from torch import Tensor

from cockpit import limits
from cockpit.transfers import Reading, sent
from cockpit.vectors import wide

# Values formed at a time: few enough to stay in cache while every statistic reads them.
CHUNK = 2**21
# On an accelerator each operation has a cost, however small it is. So chunks are large there.
_DEVICE_CHUNK, _BYTES_PER_VALUE = 2**26, 32
# Longer sums of products lose accuracy in float32.
_RUN = 2**17


def chunk_on(device: torch.device) -> int:
    if device.type == "cpu":
        return CHUNK
    return int(max(CHUNK, min(_DEVICE_CHUNK, limits.current().room / _BYTES_PER_VALUE)))


def chunks(count: int, size: int, limit: int | None = None) -> Iterator[slice]:
    step = max(1, (CHUNK if limit is None else limit) // max(size, 1))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


class Drawn(NamedTuple):
    """Some of a piece's values. Their last axis runs along the columns."""

    values: Tensor
    columns: Callable[[], Tensor | slice]
    # How many values each of them stands for.
    multiplicity: Tensor | float = 1.0


def _in_runs(values: Tensor) -> tuple[Tensor, Tensor]:
    """The last axis as whole runs, and the rest."""
    whole = values.shape[-1] // _RUN * _RUN
    return values[..., :whole].unflatten(-1, (-1, _RUN)), values[..., whole:]


def products(rows: Tensor, vector: Tensor) -> Tensor:
    if len(vector) <= _RUN:
        return rows @ vector.to(rows.dtype)
    if not rows.is_cpu:
        (runs, rest), (along, end) = _in_runs(rows), _in_runs(vector.to(rows.dtype))
        by_run = runs.reshape(-1, *along.shape).transpose(0, 1) @ along[..., None]
        return by_run.sum(0).view(rows.shape[:-1]) + rest @ end
    parts = zip(rows.split(_RUN, -1), vector.to(rows.dtype).split(_RUN), strict=True)
    return reduce(torch.add, (x @ y for x, y in parts))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def peak_of(values: Tensor) -> Tensor:
    lowest, highest = torch.aminmax(values)
    return torch.maximum(-lowest, highest)


Pieces = Iterator[tuple[slice, "Piece"]]


class Block:
    count: int  # of samples
    size: int  # of a row
    device: torch.device
    columns = slice(None)  # the elements of the parameter that a row covers

    def rows(self, which: slice) -> Tensor:
        """The gradients of some samples, flat and in at least float32."""
        raise NotImplementedError

    def _chunks(self, size: int) -> Iterator[slice]:
        """Of the samples, each of which takes so many values."""
        return chunks(self.count, size, chunk_on(self.device))

    def dense_pieces(self) -> Iterator[tuple[slice, "Dense"]]:
        return ((which, Dense(self.rows(which))) for which in self._chunks(self.size))

    def pieces(self, uses: float) -> Pieces:
        """Parts to take statistics on, each with its samples.

        Args:
            uses: How many statistics follow the first. Infinite for `squares` and `peak`.
        """
        return self.dense_pieces()

    def project(self, direction: Tensor) -> Tensor:
        """Each row's product with a flat vector."""
        rows = (self.rows(which) for which in self._chunks(self.size))
        return _joined([products(some, direction) for some in rows])

    def project_on_sum(self, total: Tensor, scale: float) -> Tensor:
        """The same for a vector that is known to be the sum of the rows, divided by `scale`."""
        return self.project(total)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        slices = list(self._chunks(self.size))
        parts = ((weights[which], self.rows(which)) for which in limits.paced(slices, len(slices)))
        return reduce(
            Tensor.add_, (sent(some.to(rows.dtype), rows.device) @ rows for some, rows in parts)
        )

    def transposed(self, shape: Sequence[int]) -> "Block":
        """Each row read as a matrix of this shape, and transposed."""
        return Computed(
            self.count,
            self.size,
            self.device,
            lambda which: self.rows(which).view(-1, *shape).mT,
            lambda direction: self.project(direction.view(shape[1], shape[0]).T.flatten()),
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
        device: torch.device,
        rows: Callable[[slice], Tensor],
        project: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.count, self.size, self.device = count, size, device
        self._rows, self._project = rows, project

    def rows(self, which: slice) -> Tensor:
        return wide(self._rows(which)).reshape(-1, self.size)

    def project(self, direction: Tensor) -> Tensor:
        return (self._project or super().project)(direction)


class Shifted(Block):
    """With a flat vector added to every row."""

    def __init__(self, block: Block, offset: Tensor) -> None:
        self.count, self.size, self._block, self._offset = block.count, block.size, block, offset
        self.device = block.device

    def pieces(self, uses: float) -> Pieces:
        pieces = self._block.pieces(uses + 1)
        return ((which, piece.shifted(self._offset[piece.columns])) for which, piece in pieces)

    def project(self, direction: Tensor) -> Tensor:
        return self._block.project(direction) + products(self._offset, direction)


class Piece(Block):
    """A block on which statistics are taken at once."""

    def pieces(self, uses: float) -> Pieces:
        yield slice(0, self.count), self

    def squared_norms(self) -> Tensor:
        raise NotImplementedError

    def squares(self) -> Tensor:
        """The sum of the rows' squares."""
        raise NotImplementedError

    def peak(self) -> Tensor:
        """The largest magnitude."""
        return torch.stack([peak_of(drawn.values) for drawn in self.elements()]).max()

    def elements(self) -> Iterator[Drawn]:
        """All values."""
        for _, dense in self.dense_pieces():
            yield Drawn(dense.values, partial(slice, dense.columns.start, dense.columns.stop))

    def draw(self, count: int, phase: float) -> Iterator[Drawn]:
        """About `count` values from all over the piece. `phase` in [0, 1) varies the choice."""
        raise NotImplementedError

    def shifted(self, offset: Tensor) -> "Piece":
        return _ShiftedPiece(self, offset)


def _evenly(total: int, length: int, count: int, phase: float) -> slice:
    """A stride with no factor in common with a row's length visits all rows and columns evenly."""
    stride = max(1, total // count)
    while math.gcd(stride, length) != 1:
        stride -= 1
    return slice(int(phase * stride), total, stride)


def _indices(part: slice, like: Tensor) -> Tensor:
    return torch.arange(part.start, part.stop, part.step, device=like.device)


class Dense(Piece):
    """Rows that exist."""

    def __init__(self, values: Tensor, columns: slice = slice(None)) -> None:
        self.values, self.columns = wide(values).reshape(values.shape[0], -1), columns
        (self.count, self.size), self.device = self.values.shape, values.device

    def rows(self, which: slice) -> Tensor:
        return self.values[which]

    def project(self, direction: Tensor) -> Tensor:
        return products(self.values, direction)

    def squared_norms(self) -> Tensor:
        if self.size > _RUN and not self.values.is_cpu:
            whole, rest = (torch.linalg.vector_norm(v, dim=-1) for v in _in_runs(self.values))
            return whole.square_().sum(1).addcmul_(rest, rest)
        runs = self.values.split(_RUN, 1) if self.size > _RUN else [self.values]
        return reduce(torch.add, (torch.linalg.vector_norm(run, dim=1).square() for run in runs))

    def squares(self) -> Tensor:
        return self.values.square().sum(0)

    def elements(self) -> Iterator[Drawn]:
        yield Drawn(self.values, partial(slice, None))

    def draw(self, count: int, phase: float) -> Iterator[Drawn]:
        part = _evenly(self.count * self.size, self.size, count, phase)
        values = self.values.reshape(-1)[part]
        multiplicity = self.count * self.size / values.shape[0]
        yield Drawn(values, lambda: _indices(part, values) % self.size, multiplicity)

    def shifted(self, offset: Tensor) -> Piece:
        return Dense(self.values + offset, self.columns)


class _ShiftedPiece(Piece):
    """The statistics of rows that are never formed, with a flat vector added to each."""

    def __init__(self, piece: Piece, offset: Tensor) -> None:
        self.count, self.size, self._piece, self._offset = piece.count, piece.size, piece, offset
        self.device = piece.device

    def project(self, direction: Tensor) -> Tensor:
        return Shifted(self._piece, self._offset).project(direction)

    def squared_norms(self) -> Tensor:
        piece, offset = self._piece, self._offset
        return piece.squared_norms() + 2 * piece.project(offset) + products(offset, offset)

    def squares(self) -> Tensor:
        total = self._piece.weighted_sum(self._offset.new_full((self.count,), 2))
        return total.add_(self._offset, alpha=self.count).mul_(self._offset) + self._piece.squares()

    def elements(self) -> Iterator[Drawn]:
        return map(self._moved, self._piece.elements())

    def draw(self, count: int, phase: float) -> Iterator[Drawn]:
        return map(self._moved, self._piece.draw(count, phase))

    def _moved(self, drawn: Drawn) -> Drawn:
        return drawn._replace(values=drawn.values + self._offset[drawn.columns()])


class OuterProduct(NamedTuple):
    """Σₜ left[n, t] ⊗ right[n, t]. An integer `left`, shape (B, T), stands for one-hot vectors."""

    left: Tensor
    right: Tensor
    ids: Reading | None = None  # an integer `left`, on its way to the host

    @property
    def is_lookup(self) -> bool:
        return self.left.ndim == 2

    def of(self, which: slice) -> "OuterProduct":
        return OuterProduct(self.left[which], self.right[which])

    def band(self, rows: slice) -> "OuterProduct":
        """These rows of the matrix."""
        if not self.is_lookup:
            return OuterProduct(self.left[..., rows], self.right)
        inside = (self.left >= rows.start) & (self.left < rows.stop)
        return OuterProduct((self.left - rows.start) * inside, self.right * inside[..., None])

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


# To write a value to memory and read it again takes about as long as this many products.
_TRAFFIC = 32
# Below this many values, the number of operations counts for more than their size.
_SMALL = 2**17


class Factored(Piece):
    """Row n is a sum of terms: one for a linear layer or an embedding, more if they are shared."""

    def __init__(self, terms: Sequence[OuterProduct], height: int) -> None:
        self.terms, self.shape = list(terms), (height, terms[0].right.shape[-1])
        self.count, self.size = terms[0].left.shape[0], math.prod(self.shape)
        self.device = terms[0].right.device
        self._length = sum(term.right.shape[1] for term in terms)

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

    def dense_pieces(self) -> Iterator[tuple[slice, Dense]]:
        """A row of a vocabulary's size comes in bands."""
        if self.size <= (limit := chunk_on(self.device)):
            yield from super().dense_pieces()
            return
        height, width = self.shape
        for rows in chunks(height, width, limit):
            columns = slice(rows.start * width, rows.stop * width)
            for which in self._chunks(columns.stop - columns.start):
                band = [term.of(which).band(rows) for term in self.terms]
                values = Factored(band, rows.stop - rows.start).rows(slice(None))
                yield which, Dense(values, columns)

    def pieces(self, uses: float) -> Pieces:
        (first, *others), height, length = self.terms, self.shape[0], self._length
        if not others and first.left.shape[1:] == (1, height):
            return RankOne(self.terms, height).pieces(uses)
        if self.count * self.size < _SMALL:
            return self.dense_pieces()
        if not others and first.is_lookup and height > length:
            return Lookups(first, height).pieces(uses)
        # Products per element of a row: for the Gram matrices, and then for each further use.
        if length * (length * sum(self.shape) / self.size + uses) < length + _TRAFFIC:
            return self._runs(length)
        return self.dense_pieces()

    def _runs(self, width: int) -> Iterator[tuple[slice, "Factored"]]:
        """So few samples at a time that a temporary of this width per position stays small."""
        if any(term.right.dtype.itemsize < 4 for term in self.terms):
            width = max(width, sum(self.shape))  # the factors are converted
        for which in self._chunks(self._length * width):
            yield which, Factored([term.of(which) for term in self.terms], self.shape[0])

    def project(self, direction: Tensor) -> Tensor:
        matrix = direction.view(self.shape)
        runs = (run.terms for _, run in self._runs(min(self.shape)))
        return _joined([reduce(torch.add, (t.project(matrix) for t in run)) for run in runs])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        def joined(term: OuterProduct) -> OuterProduct:
            right = wide(term.right)
            weighted = right * sent(weights.to(right.dtype), right.device)[:, None, None]
            return OuterProduct(term.left.flatten(0, 1)[None], weighted.flatten(0, 1)[None])

        return Factored([joined(term) for term in self.terms], self.shape[0]).rows(slice(1))[0]

    def squared_norms(self) -> Tensor:
        pairs = combinations_with_replacement(self.terms, 2)
        return reduce(torch.add, (a.overlap(b) * (1 if a is b else 2) for a, b in pairs))

    def draw(self, count: int, phase: float) -> Iterator[Drawn]:
        # Single samples would all get the same places, so they take one of several patterns.
        pattern = int(phase * max(1, 32 // self.count))
        shape, device = (self.count, math.ceil(count / self.count)), self.terms[0].right.device
        i, j = _scatter(shape, self.shape, pattern, device)
        parts = ((term.left_at(i) * _entries(term.right, j)).sum(1) for term in self.terms)
        values, multiplicity = reduce(torch.add, parts), self.size / shape[1]
        yield Drawn(values.flatten(), lambda: (i * self.shape[1] + j).flatten(), multiplicity)

    def transposed(self, shape: Sequence[int]) -> Block:
        if tuple(shape) != self.shape or any(term.is_lookup for term in self.terms):
            return super().transposed(shape)
        return Factored([OuterProduct(t.right, t.left) for t in self.terms], self.shape[1])


class RankOne(Factored):
    """Row n is left[n] ⊗ right[n], as for a linear layer on vectors."""

    pieces = Piece.pieces

    def __init__(self, terms: Sequence[OuterProduct], height: int) -> None:
        super().__init__(terms, height)
        self._left, self._right = (wide(factor[:, 0]) for factor in terms[0][:2])

    def squared_norms(self) -> Tensor:
        left, right = (torch.linalg.vector_norm(f, dim=1) for f in (self._left, self._right))
        return left.mul_(right).square_()

    def project_on_sum(self, total: Tensor, scale: float) -> Tensor:
        is_cheaper = self.count * sum(self.shape) < self.size and self.count**2 <= CHUNK
        # From narrower factors, the sum that PyTorch formed is too coarse to pass for this one.
        if not is_cheaper or self._left.dtype != self.terms[0].left.dtype:
            return self.project(total)
        return (self._left @ self._left.T).div_(scale).mul_(self._right @ self._right.T).sum(1)

    def squares(self) -> Tensor:
        return (self._left.square().T @ self._right.square()).flatten()

    def peak(self) -> Tensor:
        return (self._left.abs().amax(1) * self._right.abs().amax(1)).max()


class Lookups(Factored):
    """Row n is zero but for the entries of a table that sample n looked up."""

    pieces = Piece.pieces

    def __init__(self, term: OuterProduct, height: int) -> None:
        super().__init__([term], height)
        # The ids are sorted on the host, which has to know how many of them differ.
        (ids,) = (term.ids or Reading([term.left])).values
        samples = torch.arange(self.count, device="cpu")
        # An entry that a sample looks up twice adds up before it is squared.
        pairs, places = (samples[:, None] * height + ids).unique(return_inverse=True)
        self._host_ids = pairs % height
        self._samples, self._ids, places = (
            sent(indices, self.device) for indices in (pairs // height, self._host_ids, places)
        )
        gradients = wide(term.right).flatten(0, 1)
        self._values = gradients.new_zeros(len(pairs), self.shape[1])
        self._values.index_add_(0, places.flatten(), gradients)

    def squared_norms(self) -> Tensor:
        squares = Dense(self._values).squared_norms()
        return squares.new_zeros(self.count).index_add_(0, self._samples, squares)

    def squares(self) -> Tensor:
        table = self._values.new_zeros(self.shape)
        return table.index_add_(0, self._ids, self._values.square()).flatten()

    def peak(self) -> Tensor:
        return peak_of(self._values)

    def elements(self) -> Iterator[Drawn]:
        yield self._looked_up(slice(0, self._values.numel(), 1))
        absences = self._absences()
        for part in chunks(self.size, 1):
            yield from self._zeros(slice(part.start, part.stop, 1), absences)

    def draw(self, count: int, phase: float) -> Iterator[Drawn]:
        """Uniform draws would hardly ever meet a value other than zero, so those get their own."""
        width, stored = self.shape[1], self._values.numel()
        drawn = self._looked_up(_evenly(stored, width, count, phase))
        yield drawn._replace(multiplicity=stored / len(drawn.values))
        for zeros in self._zeros(_evenly(self.size, width, count, phase), self._absences()):
            shares = zeros.multiplicity / torch.as_tensor(zeros.multiplicity, device="cpu").sum()
            yield zeros._replace(multiplicity=shares * (self.count * self.size - stored))

    def _looked_up(self, part: slice) -> Drawn:
        def columns() -> Tensor:
            places, width = _indices(part, self._ids), self.shape[1]
            return self._ids[places // width] * width + places % width

        return Drawn(self._values.view(-1)[part], columns)

    def _absences(self) -> Tensor:
        """Per entry of the table, the number of samples that did not look it up."""
        return self.count - torch.bincount(self._host_ids, minlength=self.shape[0])

    def _zeros(self, part: slice, absences: Tensor) -> Iterator[Drawn]:
        columns = _indices(part, absences)
        counts = absences[columns // self.shape[1]]
        columns, counts = columns[counts > 0], counts[counts > 0]
        if len(columns):
            zeros = self._values.new_zeros(len(columns))
            yield Drawn(zeros, partial(sent, columns, self.device), counts.double())


@lru_cache(maxsize=64)
def _scatter(
    shape: tuple[int, int], matrix: tuple[int, int], pattern: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Random places in a matrix, for each sample. Drawing them takes longer than using them."""
    generator = torch.Generator().manual_seed(math.prod(matrix) + pattern)
    i, j = (torch.randint(length, shape, generator=generator, device="cpu") for length in matrix)
    return sent(i, device), sent(j, device)


def outer(left: Tensor, right: Tensor) -> Factored:
    """Row n is Σₜ left[n, t] ⊗ right[n, t]."""
    return Factored([OuterProduct(left, right)], left.shape[-1])


def zero_block(count: int, like: Tensor) -> Block:
    """For a parameter that these samples do not reach."""
    height = len(like) if like.ndim else 1
    ids = like.new_zeros(count, 1, dtype=torch.int64)
    zeros = like.new_zeros(count, 1, like.numel() // height)
    return Factored(
        [OuterProduct(ids, zeros, Reading([torch.zeros_like(ids, device="cpu")]))], height
    )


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
            first.device,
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
    lefts, rights, _ = zip(*terms, strict=True)
    return OuterProduct(torch.cat(lefts, 1), torch.cat(rights, 1))


def pooled(block: Block, members: Tensor) -> Block:
    """Row n is the sum of the rows `members[n]`, which lie at equal distances."""
    count, width = members.shape
    if isinstance(block, Factored):
        pairs = ([f[members].flatten(1, 2) for f in term[:2]] for term in block.terms)
        return Factored([OuterProduct(left, right) for left, right in pairs], block.shape[0])
    stride = int(members[1, 0] - members[0, 0]) if count > 1 else 1

    def rows(which: slice) -> Tensor:
        some = members[which]
        first, last = int(some[0, 0]), int(some[-1, 0])
        if stride > 1:
            return block.rows(slice(first, last + width)).unflatten(0, (-1, width)).sum(1)
        parts = (block.rows(slice(start, start + len(some))) for start in some[0].tolist())
        return reduce(torch.add, parts)

    return Computed(
        count, block.size, block.device, rows, lambda v: block.project(v)[members].sum(1)
    )
