"""Vectors of which each rank holds a part, cut as the parameters are."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cockpit import limits
from cockpit.capture.fsdp import holders, is_flattened, is_spread
from cockpit.capture.parameters import part_count
from cockpit.errors import Skip
from cockpit.internals import internal
from cockpit.ranks import Ranks, Sum, Transfer
from cockpit.text import size
from cockpit.vectors import Vector, dot, floats

# Small tensors travel together, up to so many values.
BUCKET = 2**20
# A model of up to so many bytes is held whole on each rank for a step, if there is room.
LARGEST_WHOLE = 2**28
_OTHER_CUT = (
    "the parameters are cut in another way than by `fully_shard` over all ranks, as in tensor "
    "parallelism, so only the loss, gradient norms, distances and update sizes can be had"
)


class Cut(NamedTuple):
    """How a tensor is divided.

    Attributes:
        spans: For each rank, where its part starts on that axis, and how long it is.
        peers: The ranks, this one among them, that hold the tensor once between them.
    """

    axis: int
    spans: Sequence[tuple[int, int]]
    peers: Sequence[int]

    def part(self, whole: Tensor, rank: int) -> Tensor:
        return whole.narrow(self.axis, *self.spans[rank]) if len(self.peers) > 1 else whole


class Division:
    """How the ranks divide some of a model's parameters.

    Attributes:
        devices: Where the model computes with each.
        counts: Into how many parts each is cut.
    """

    def __init__(self, parameters: Sequence[Tensor], model: nn.Module, ranks: Ranks) -> None:
        self.ranks, self._parameters, self._is_flattened = ranks, parameters, is_flattened(model)
        held = holders(model)
        self.devices = [held.get(parameter, parameter).device for parameter in parameters]
        self.shapes = [parameter.shape for parameter in parameters]
        self.counts = [part_count(parameter) for parameter in parameters]
        self._are_fsdps = all(
            p in held and not held[p].is_dtensor for p in parameters if is_spread(p)
        )
        self._cuts: list[Cut] | None = None

    def require_all_parts(self) -> None:
        """For sums over the elements."""
        if self._is_flattened:
            raise Skip("FSDP1 hides where its parameters' parts belong; use fully_shard (FSDP2)")
        if any(self.ranks.size % count for count in set(self.counts)):
            raise Skip("other ranks hold parts of the parameters, and are out of reach")

    def require_cuts(self) -> list[Cut]:
        """For whole tensors."""
        self.require_all_parts()
        if not self._are_fsdps:
            raise Skip(_OTHER_CUT)
        if self._cuts is None:
            lines = cache(self._lines)
            self._cuts = [self._cut(parameter, lines) for parameter in self._parameters]
        return self._cuts

    @cached_property
    def buckets(self) -> list[tuple[int, ...]]:
        """For each position, those that travel with it."""
        runs = in_runs(range(len(self.shapes)), self.shapes, BUCKET)
        return [bucket for bucket in map(tuple, runs) for _ in bucket]

    @property
    def whole_bytes(self) -> int:
        pairs = zip(self.shapes, self._parameters, strict=True)
        return sum(shape.numel() * max(p.element_size(), 4) for shape, p in pairs)

    def _lines(self, mesh: Any, axis: int) -> list[list[int]]:
        """The groups of ranks along one axis of a mesh."""
        members = self.ranks.link.members if self.ranks.link else ()
        lines = mesh.mesh.movedim(axis, -1).reshape(-1, mesh.size(axis)).tolist()
        if {rank for line in lines for rank in line} != set(members):
            raise Skip(_OTHER_CUT)
        return [list(map(members.index, line)) for line in lines]

    def _cut(self, parameter: Any, lines_of: Any) -> Cut:
        if part_count(parameter) == 1:
            return Cut(0, (), [self.ranks.rank])
        cutting = [(i, at) for i, at in enumerate(parameter.placements) if not at.is_replicate()]
        (axis, placement), *others = cutting
        if others or type(placement).__name__ != "Shard":
            raise Skip(_OTHER_CUT)
        lines, length = lines_of(parameter.device_mesh, axis), parameter.shape[placement.dim]
        each = math.ceil(length / len(lines[0]))
        starts = {rank: min(i * each, length) for line in lines for i, rank in enumerate(line)}
        spans = [(starts[rank], min(each, length - starts[rank])) for rank in sorted(starts)]
        return Cut(placement.dim, spans, next(line for line in lines if self.ranks.rank in line))


def in_runs(
    positions: Iterable[int], shapes: Sequence[torch.Size], values: float
) -> Iterator[list[int]]:
    """Each has at most so many values, or is a single tensor."""
    run, held = list[int](), 0
    for position in positions:
        if run and held + shapes[position].numel() > values:
            yield run
            run, held = [], 0
        run.append(position)
        held += shapes[position].numel()
    if run:
        yield run


def fits_on_a_rank(*divisions: Division) -> bool:
    """The weights, with a few vectors of their size."""
    need = sum(division.whole_bytes for division in divisions)
    return need <= min(LARGEST_WHOLE, limits.current().room / 8)


@contextmanager
def _unwatched() -> Iterator[None]:
    """A transfer may begin inside a sandbox, which would record it or cut it short."""
    without_modes = internal("torch.utils._python_dispatch._disable_current_modes")
    with without_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def _for_the_link(tensor: Tensor) -> Tensor:
    return tensor.cpu().contiguous()


class WholeNorms(list[float]):
    """Norms that are over all ranks already."""


class Shards(Vector):
    """Its tensors are this rank's parts. Its norms and sums are the whole's, and take all ranks."""

    division: Division
    # Under which the other ranks know it.
    _name: Hashable = None
    # The tensors that came last, by position.
    _wholes: dict[int, Tensor]

    @classmethod
    def of(cls, division: Division, tensors: Iterable[Tensor], name: Hashable = None) -> "Shards":
        shards = cls(tensors)
        shards.division, shards._wholes = division, {}
        if name is not None:
            shards._share_as(name)
        return shards

    def like(self, tensors: Iterable[Tensor]) -> "Shards":
        return Shards.of(self.division, tensors)

    def part_of(self, wholes: Iterable[Tensor]) -> "Shards":
        triples = zip(self.division.require_cuts(), wholes, self, strict=True)
        rank = self.division.ranks.rank
        return self.like(
            cut.part(whole, rank).to(own.device, copy=True).reshape(own.shape)
            for cut, whole, own in triples
        )

    @cached_property
    def outline(self) -> Sequence[Tensor]:
        triples = zip(self, self.division.shapes, self.division.devices, strict=True)
        return [own.new_zeros((), device=device).expand(shape) for own, shape, device in triples]

    def shared(self) -> "Shards":
        self._share_as(self.division.ranks.new_name())
        return self

    def _share_as(self, name: Hashable) -> None:
        if self._name is None:
            self._lender = _Lender(self.division, tuple(self), self._wholes)
        self._name, self.division.ranks.shared[name] = name, self._lender

    def whole(self, position: int) -> Tensor:
        if position not in self._wholes:
            self._fetch(self.division.buckets[position])
        return self._wholes[position]

    def gathered(self) -> Vector:
        if not fits_on_a_rank(self.division):
            raise Skip(
                too_large(self.division) + "; write the quantity so that it `works_on_shards`"
            )
        return self.shared().all_whole()

    def all_whole(self) -> Vector:
        self._fetch(tuple(range(len(self))))
        found = Vector(self._wholes[position] for position in range(len(self)))
        self.release()
        return found

    def release(self) -> None:
        self._wholes.clear()

    def _fetch(self, positions: tuple[int, ...]) -> None:
        self.release()
        if positions:
            with _unwatched():
                self.division.ranks.request(self._name, positions)

    def summed(self, numbers: Iterable[Any]) -> list[float]:
        self.division.require_all_parts()
        ranks, own = self.division.ranks, floats(numbers)
        by_tensor = zip(*ranks.gather("sums of shards", lambda: own), strict=True)
        # Each part is held by as many ranks as there are copies of it.
        pairs = zip(self.division.counts, by_tensor, strict=True)
        return [sum(parts) * (count / ranks.size) for count, parts in pairs]

    @property
    def norms(self) -> list[float]:
        return WholeNorms(super().norms)

    def whole_norms(self, norms: list[float]) -> list[float]:
        if isinstance(norms, WholeNorms):
            return norms
        return WholeNorms(square**0.5 for square in self.summed(norm * norm for norm in norms))

    def flat_dot(self, a: Tensor, b: Tensor) -> float:
        division, sizes = self.division, [part.numel() for part in self]
        if len(counts := set(division.counts)) > 1:
            return self.like(a.split(sizes)).dot(b.split(sizes))
        own = float(dot(a, b))
        return sum(division.ranks.gather("dot", lambda: own)) * (min(counts) / division.ranks.size)


def too_large(*divisions: Division) -> str:
    need = sum(division.whole_bytes for division in divisions)
    return f"it needs all {size(need)} of the sharded weights on each rank"


class _Lender:
    """Sends a vector's shards to the ranks that ask for them, and puts those together."""

    def __init__(
        self, division: Division, shards: Sequence[Tensor], wholes: dict[int, Tensor]
    ) -> None:
        self._division, self._shards, self.wholes = division, shards, wholes

    def transfer(self, positions: tuple[int, ...], askers: list[int]) -> Transfer:
        division, rank = self._division, self._division.ranks.rank
        sends, receives, wholes, strided = [], [], {}, []
        cuts = division.require_cuts()
        for position in positions:
            cut, own = cuts[position], _for_the_link(self._shards[position])
            others = [peer for peer in cut.peers if peer != rank]
            sends += [(peer, own) for peer in others if peer in askers]
            if rank in askers:
                wholes[position] = whole = own.new_empty(division.shapes[position])
                cut.part(whole, rank).view(own.shape).copy_(own)
                for peer in others:
                    place = cut.part(whole, peer)
                    receives.append((peer, buffer := place.contiguous()))
                    strided += [] if buffer is place else [(place, buffer)]

        def finish() -> None:
            for place, buffer in strided:
                place.copy_(buffer)
            self.wholes.update((i, whole.to(division.devices[i])) for i, whole in wholes.items())

        return Transfer(sends, receives, finish)


def release(ranks: Ranks) -> None:
    """Let go of the whole tensors that any vector has kept."""
    for shared in ranks.shared.values():
        if isinstance(shared, _Lender):
            shared.wholes.clear()


class ShardedSum(Sum):
    """A rank adds to a few whole tensors at a time, and then sends each part to its owners.

    So a tensor from `self[position]` is good until the next one is asked for.
    """

    def __init__(self, topic: Hashable, like: Shards, ranks: Ranks, at_once: bool) -> None:
        super().__init__(topic, like, ranks)
        self._division, self._open = like.division, dict[int, Tensor]()
        self._most = math.inf if at_once else BUCKET
        self._name = ranks.new_name()
        ranks.shared[self._name] = self

    def __getitem__(self, position: int) -> Tensor:
        if position not in self._open:
            like = self._vector.outline[position]
            if sum(map(torch.numel, (like, *self._open.values()))) > self._most:
                self._send()
            self._open[position] = like.new_zeros(like.shape)
        return self._open[position]

    def total(self) -> Vector:
        self._send()
        self._ranks.agree(self._topic, lambda: None)  # Others may still be sending.
        return self._vector

    def transfer(self, positions: tuple[int, ...], askers: list[int]) -> Transfer:
        rank, everyone = self._ranks.rank, range(self._ranks.size)
        sends, receives, terms = [], [], []
        cuts = self._division.require_cuts()
        for position in positions:
            cut, own = cuts[position], self._vector[position]
            # In the order of the ranks, so that the copies of a part stay equal.
            for asker in askers:
                if asker == rank:
                    part_of = partial(cut.part, self._open[position])
                    sends += [(r, _for_the_link(part_of(r))) for r in everyone if r != rank]
                    terms.append((own, part_of(rank)))
                else:
                    receives.append((asker, buffer := torch.empty_like(own, device="cpu")))
                    terms.append((own, buffer))

        def finish() -> None:
            for own, term in terms:
                own.add_(term.to(own.device).reshape(own.shape))

        return Transfer(sends, receives, finish)

    def _send(self) -> None:
        if positions := tuple(sorted(self._open)):
            with _unwatched():
                self._ranks.request(self._name, positions)
        self._open = {}
