"""Which of the calls in one loss are about the same samples.

They are if one feeds the other, if their outputs meet row by row, if their inputs are equal, or if
they run different parts of the model in turn. Otherwise each *group* has samples of its own.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

from torch import nn

from cockpit.capture.calls import Call, Output
from cockpit.capture.graph import Edge, Node, inputs_of, signed, walk
from cockpit.capture.objective import Objective, OpaqueCode, Weight
from cockpit.capture.reader import GraphReader, reads_data
from cockpit.capture.trees import tensors_in

RowSource = Output | OpaqueCode
# Whose samples a tensor holds: one member's, or after a concatenation those of several in a row.
_Owners = tuple[Hashable, ...]


class Group(NamedTuple):
    rows: list[RowSource]
    calls: list[Call]

    @property
    def lengths(self) -> set[int]:
        return {length for row in self.rows for length in _lengths(row.shape)}


def _lengths(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Those that may count the samples."""
    return shape[:-1][:2] or shape or (1,)


def _member(row: RowSource) -> Hashable:
    return row.call if isinstance(row, Output) else row


def _stacks(node: Node) -> bool:
    is_joining = node.name() in ("CatBackward0", "StackBackward0")
    return is_joining and signed(node._saved_dim) % len(Edge(node, 0).shape) == 0


def _contents(call: Call) -> Hashable | None:
    """Equal for calls on equal batches. Single samples may be equal by chance, as states are."""
    tensors = tensors_in(call.arguments)
    first = next((tensor for tensor in tensors if tensor.ndim), None)
    if first is None or len(first) < 2 or (first.ndim == 1 and first.is_floating_point()):
        return None
    return tuple(call.input_shapes), *first.to_dense().flatten()[:8].tolist()


def _have_equal_inputs(one: Call, other: Call) -> bool:
    pairs = zip(tensors_in(one.arguments), tensors_in(other.arguments), strict=False)
    return all(a.equal(b) for a, b in pairs)


class Grouping:
    """Disjoint sets of calls, and of rows that come from no call."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def groups(
        self,
        objective: Objective,
        nodes: Sequence[Node],
        edges: Mapping[RowSource, Edge],
        reader: GraphReader,
    ) -> list[Group]:
        """After one more backward pass, which has these nodes, and its rows at these edges."""
        if len({*objective.inputs, *map(_member, objective.rows)}) > 1:
            self._follow(nodes, edges, reader)
            self._join_equal_inputs(objective.calls)
            self._join_turns(self._collect(objective), reader)
        return self._collect(objective)

    def _root(self, member: Hashable) -> Hashable:
        while (parent := self._parents.get(member, member)) is not member:
            self._parents[member] = self._parents.get(parent, parent)
            member = parent
        return member

    def _join(self, members: Iterable[Hashable]) -> None:
        first, *others = map(self._root, members)
        self._parents |= {other: first for other in others if other is not first}

    def _collect(self, objective: Objective) -> list[Group]:
        found: dict[Hashable, Group] = defaultdict(lambda: Group([], []))
        for row in objective.rows:
            found[self._root(_member(row))].rows.append(row)
        for call in objective.calls:
            found[self._root(call)].calls.append(call)
        groups = [group for group in found.values() if group.rows]
        return sorted(groups, key=lambda group: min(row.order for row in group.rows))

    def _follow(
        self, nodes: Sequence[Node], edges: Mapping[RowSource, Edge], reader: GraphReader
    ) -> None:
        rows = {edge: row for row, edge in edges.items()}
        of_model = set(walk(rows))
        has_opaque_rows = any(isinstance(row, OpaqueCode) for row in edges)
        lengths: dict[Hashable, set[int]] = defaultdict(set)
        for row in edges:
            lengths[_member(row)].update(_lengths(row.shape))
        owners: dict[Node, _Owners] = {}

        def owners_at(edge: Edge) -> _Owners:
            below = owners.get(edge.node, ())
            row = rows.get(edge) or (reader.output_at(edge) if edge.node.metadata else None)
            if row is None:
                return below
            self._join((_member(row), *below))
            return (_member(row),)

        for node in nodes:
            operands = inputs_of(node)
            held = [(edge, some) for edge in operands if (some := owners_at(edge))]
            if node in of_model:
                if held:
                    self._join(member for _, some in held for member in some)
                    owners[node] = held[0][1]
                elif has_opaque_rows and operands and reads_data(node):
                    owners[node] = (object(),)  # a first layer, which several rows may share
            elif len(held) == 1:
                owners[node] = held[0][1]
            elif held and _stacks(node):
                owners[node] = tuple(member for _, some in held for member in some)
            elif held:
                owners[node] = self._meet(held, lengths)

    def _meet(
        self, held: list[tuple[Edge, _Owners]], lengths: Mapping[Hashable, set[int]]
    ) -> _Owners:
        """In the loss code. Single numbers are terms of the loss, or statistics of a batch."""
        by_row = [some for edge, some in held if prod(edge.shape) > 1]
        if not by_row:
            return held[0][1] if len({some for _, some in held}) == 1 else ()
        first, *others = by_row
        for other in (other for other in others if len(other) == len(first)):
            for pair in zip(first, other, strict=True):
                if lengths[pair[0]] & lengths[pair[1]]:
                    self._join(pair)
        return first

    def _join_equal_inputs(self, calls: Sequence[Call]) -> None:
        seen: dict[Hashable, Call] = {}
        for call in (call for call in calls if not any(call.edges) or len(calls) <= 8):
            if (key := _contents(call)) is not None:
                earlier = seen.setdefault(key, call)
                if earlier is not call and _have_equal_inputs(earlier, call):
                    self._join((earlier, call))

    def _join_turns(self, groups: Sequence[Group], reader: GraphReader) -> None:
        """An actor and then a critic are one forward pass. A weight used again begins the next."""

        @cache
        def weights_of(module: nn.Module) -> set[Any]:
            return {module, *map(reader.position_of, module.parameters())} - {None}

        used: set[Any] = set()
        for before, group in zip([None, *groups], groups, strict=False):
            opaque = (s for row in group.rows if isinstance(row, OpaqueCode) for s in row.sources)
            own = {source.position for source in opaque if isinstance(source, Weight)}
            own = own.union(*(weights_of(call.module) for call in group.calls))
            if before is not None and used.isdisjoint(own) and _are_alike(before, group):
                self._join((_member(before.rows[0]), _member(group.rows[0])))
                used |= own
            else:
                used = own


def _are_alike(one: Group, other: Group) -> bool:
    """Whether they may have the same number of samples."""
    inputs = [
        {call.input_shapes[0][0] for call in group.calls if call.input_shapes}
        for group in (one, other)
    ]
    return bool(one.lengths & other.lengths or inputs[0] & inputs[1])


class Pairing(NamedTuple):
    """So many rows, of which `width` meet: neighbours, or one from each half or third."""

    rows: int
    width: int
    adjacent: bool


def _cut_at(edge: Edge) -> Pairing | None:
    node = edge.node
    if not node.name().startswith(("Split", "SliceBackward")) or not edge.shape:
        return None
    whole, part = inputs_of(node)[0].shape, edge.shape
    if part[0] and whole[0] in (2 * part[0], 3 * part[0]):
        return Pairing(whole[0], whole[0] // part[0], getattr(node, "_saved_step", 1) > 1)
    return None


def find_pairing(loss_code: Sequence[Node]) -> Pairing | None:
    """Where equal parts of one batch meet, as chosen and rejected answers do."""
    cuts: dict[Node, dict[Edge, Pairing]] = {}
    for node in loss_code:
        below: dict[Edge, Pairing] = {}
        for edge in inputs_of(node):
            cut = _cut_at(edge)
            below |= cuts.get(edge.node, {}) if cut is None else {edge: cut}
        if below and not _stacks(node):
            (first, *others), shape = below.values(), Edge(node, 0).shape
            if shape[:1] == (first.rows // first.width,) and set(others) <= {first}:
                if len(below) == first.width:
                    return first
                cuts[node] = below
    return None
