"""The user's loss as a recipe: from recorded calls and parameters to one scalar."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from cockpit.capture.calls import Call, Output
from cockpit.capture.expansion import Expansion
from cockpit.capture.graph import Chain, Edge, edge_of, follow, inputs_of, walk
from cockpit.capture.reader import GraphReader, find_rows
from cockpit.capture.terms import summands, with_its_softmax


class Weight(NamedTuple):
    position: int


@dataclass(frozen=True, eq=False)
class OpaqueCode:
    """Code of the user's between the calls or after them. It has derivatives, but no value."""

    expansion: Expansion
    sources: list["Source"]
    shape: tuple[int, ...]
    order: int  # as a call's


Source = Output | Weight | OpaqueCode


class KnownTerm(NamedTuple):
    weight: float
    function: Callable[[Tensor], Tensor]
    chain: Chain
    output: Output
    value: Tensor


@dataclass
class Objective:
    """The loss is the sum of the terms, the losses that the model returned, and the remainder."""

    terms: list[KnownTerm] = field(default_factory=list)
    returned: list[tuple[float, Output]] = field(default_factory=list)
    remainders: list[OpaqueCode] = field(default_factory=list)
    # Per call, where each of its tensors comes from. None stands for data.
    inputs: dict[Call, list[tuple[Chain, Source] | None]] = field(default_factory=dict)
    rows: list[Output | OpaqueCode] = field(default_factory=list)
    has_penalty: bool = False
    entangled: bool = False

    @property
    def calls(self) -> list[Call]:
        return sorted(self.inputs, key=lambda call: call.order)

    @property
    def lacks_curvature(self) -> bool:
        return any(opaque.expansion.no_curvature for opaque in self.remainders)

    @property
    def opaque_below_rows(self) -> list[OpaqueCode]:
        links = (link for links in self.inputs.values() for link in links if link is not None)
        return [s for s in (*self.rows, *(s for _, s in links)) if isinstance(s, OpaqueCode)]

    @property
    def hides_layers(self) -> bool:
        """Whether a weight meets the samples in code that a replay cannot run."""
        sources = (source for opaque in self.opaque_below_rows for source in opaque.sources)
        return any(isinstance(source, Weight) for source in sources)


class ObjectiveBuilder:
    """Adds what one `backward` call differentiates to an objective. Reads the user's graph."""

    def __init__(self, objective: Objective, reader: GraphReader, second_order: bool) -> None:
        self._objective, self._reader, self._second_order = objective, reader, second_order
        self._sources: dict[Edge, Source | None] = {}
        self._unlinked: list[Call] = []
        self._scale = 1.0
        self._known_rows = set(objective.rows)
        # Where this pass has its rows.
        self.edges: dict[Output | OpaqueCode, Edge] = {}

    def add(self, root: Edge, scale: float) -> None:
        """`scale` is the loss scale in the root, which the objective leaves out."""
        reader, remainder, self._scale = self._reader, [], scale
        for edge, factor in summands(root, 1 / scale, self._ends_a_sum):
            if (output := reader.output_at(edge)) is not None:
                self._add_row(edge)
                self._objective.returned.append((factor, output))
            elif not self._add_term(edge, factor):
                remainder.append((edge, factor))
        if remainder:
            self._add_remainder(remainder)
        # A queue, not recursion: a cell called in a loop chains thousands of calls.
        while self._unlinked:
            call = self._unlinked.pop()
            self._objective.inputs[call] = [self._link(edge) for edge in call.edges]

    def _ends_a_sum(self, edge: Edge) -> bool:
        return self._reader.is_output(edge) or self._reader.is_loss_call(edge)

    def _add_term(self, edge: Edge, weight: float) -> bool:
        recognised = self._reader.term_at(edge)
        if recognised is None:
            return False
        term, prediction = recognised
        function, argument = with_its_softmax(term, edge_of(prediction), self._reader.is_output)
        chain, start = follow(argument, self._reader.is_output)
        output = self._reader.output_at(start)
        if output is None:
            return False
        self._add_row(start)
        value = term.value(prediction.detach()).detach()
        self._objective.terms.append(KnownTerm(weight, function, chain, output, value))
        return True

    def _add_remainder(self, targets: list[tuple[Edge, float]]) -> None:
        reader, objective = self._reader, self._objective
        cut = find_rows([edge for edge, _ in targets], reader.is_output, reader.is_parameter)
        ends = [edge for edge in cut.rows if self._add_row(edge)] + cut.shared
        if ends:
            objective.remainders.append(self._opaque(targets, ends))
        objective.has_penalty |= bool(cut.shared)
        objective.entangled |= cut.entangled

    def _add_row(self, edge: Edge) -> bool:
        source = self._source(edge)
        if isinstance(source, (Output, OpaqueCode)) and source not in self.edges:
            self.edges[source] = edge
            self._objective.rows += [] if source in self._known_rows else [source]
        return source is not None

    def _link(self, edge: Edge | None) -> tuple[Chain, Source] | None:
        if edge is None:
            return None
        chain, start = follow(edge, self._reader.is_source)
        if not self._reader.is_source(start):
            chain, start = Chain(edge.shape, []), edge
        source = self._source(start)
        return None if source is None else (chain, source)

    def _source(self, edge: Edge) -> Source | None:
        if edge not in self._sources:
            self._sources[edge] = self._find_source(edge)
        return self._sources[edge]

    def _find_source(self, edge: Edge) -> Source | None:
        reader = self._reader
        if (output := reader.output_at(edge)) is not None:
            if output.call not in self._objective.inputs:
                output.call.expect_a_replay()
                self._objective.inputs[output.call] = []
                self._unlinked.append(output.call)
            return output
        if (position := reader.position(edge)) is not None:
            return Weight(position)
        below = (e for node in walk([edge], reader.is_source) for e in inputs_of(node))
        ends = list(dict.fromkeys(filter(reader.is_source, below)))
        return self._opaque([(edge, 1.0)], ends) if ends else None

    def _opaque(self, targets: Sequence[tuple[Edge, float]], ends: list[Edge]) -> OpaqueCode:
        expansion = Expansion(targets, dict.fromkeys(ends), self._second_order, self._scale)
        sources, top = [s for edge in expansion.sources if (s := self._source(edge))], targets[0][0]
        return OpaqueCode(expansion, sources, top.shape, top.node._sequence_nr())
