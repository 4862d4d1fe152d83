"""Find the operations at which weights meet the samples, and apply the rules there."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cockpit import limits
from cockpit.capture.graph import RESHAPES, Edge, Node, inputs_of, operand, operands_of, pull, walk
from cockpit.capture.reader import reads_data
from cockpit.capture.replay import Replay
from cockpit.engines.blocks import CHUNK, Block, Computed, Dense, added
from cockpit.engines.layers.rules import RULES, Site, by_masking, lookup
from cockpit.engines.layout import Layout
from cockpit.engines.sample_axes import AxisReport
from cockpit.transfers import on_this_threads_behalf
from cockpit.vectors import wide

# More operations than this between a site and its parameters are a network, not a weight.
_LARGEST_WEIGHT_GRAPH = 48
# Behind a factor that is still zero, these may yet turn out to mix the samples.
_MIXERS = ("Flip", "Roll", "Mean")


class SitePlan(NamedTuple):
    node: int  # its place in the walk of the graph
    operand: int
    layouts: dict[int, Layout]
    parameters: frozenset[int]


class Survey(NamedTuple):
    sites: list[SitePlan]
    unserved: dict[int, str]  # parameters that have a use which is no site, and why
    # Computed from the samples, yet no axis keeps them apart: they are reordered, or interact.
    scrambled: list[Node]
    # A layer had no gradient, as below a zero LoRA factor: look again at the next step.
    provisional: bool


def survey(replay: Replay, axes: AxisReport, batch_size: int) -> Survey:
    nodes, known = replay.nodes, set(replay.nodes)
    weight_side = _weight_side(nodes, axes)
    sites: list[SitePlan] = []
    unserved: dict[int, str] = {}
    for place, node in enumerate(nodes):
        if node in weight_side or not (node in axes.apart or node in axes.mixed):
            continue
        for index in range(len(node.next_functions)):
            edge = operand(node, index)
            if edge.node is None or not (edge.node in weight_side or edge.node not in known):
                continue
            below = frozenset(parameters_below(edge, replay.position))
            if not below:
                continue
            if node in axes.mixed or len(walk([edge])) > _LARGEST_WEIGHT_GRAPH:
                why = "no axis keeps the samples apart where it is used"
                unserved |= dict.fromkeys(below, why)
            else:
                sites.append(SitePlan(place, index, axes.apart[node], below))
    mixed = weight_side & axes.mixed
    # If some lookup keeps the samples apart, the others are of positions, whatever their shape.
    looks_up_samples = any(node.name() == EMBEDDING for node in axes.apart)
    shapes = [] if looks_up_samples else replay.batch.input_shapes
    steps = {n for place in {site.node for site in sites} for n in _time_steps(nodes[place])}
    return Survey(
        sites,
        unserved,
        [n for n in nodes if n in mixed and (n in steps or _holds_samples(n, batch_size, shapes))],
        any(n.name().startswith(_MIXERS) or _uses_a_parameter(n, replay) for n in axes.silent),
    )


def _weight_side(nodes: Sequence[Node], axes: AxisReport) -> set[Node]:
    """Nodes in and below which no sample is to be seen."""
    found: set[Node] = set()
    known = set(nodes)
    for node in nodes:
        below = all(edge.node in found or edge.node not in known for edge in inputs_of(node))
        if below and (node not in axes.apart or only_rearranges(node)):
            found.add(node)
    return found


def _holds_samples(node: Node, batch_size: int, input_shapes: list[tuple[int, ...]]) -> bool:
    """Whether a node that does not keep the samples apart was computed from them all the same."""
    if not reads_data(node):
        return False
    shape = Edge(node, 0).shape
    if node.name() == EMBEDDING:
        return any(sorted(shape[:-1]) == sorted(ids) and len(ids) > 1 for ids in input_shapes)
    return any(length % batch_size == 0 for length in shape[:-1][:2])


def _time_steps(node: Node) -> set[Node]:
    """Those parts of a stack that others are computed from, as in an unrolled recurrent layer."""
    parts = {edge.node for edge in inputs_of(node)} if node.name() == "StackBackward0" else set()
    below = walk(edge for part in parts for edge in inputs_of(part))
    return parts.intersection(below) if any(map(reads_data, below)) else set()


def _uses_a_parameter(node: Node, replay: Replay) -> bool:
    if only_rearranges(node):
        return False
    for edge in inputs_of(node):
        while only_rearranges(edge.node):
            edge = operand(edge.node, 0)
        if replay.is_parameter(edge):
            return True
    return False


TRANSPOSE, EMBEDDING = "TBackward0", "EmbeddingBackward0"
# Their backward formulas need sizes only, so they still work after the user's backward pass.
_STATELESS = (
    *("Slice", "Select", "Split", "Unbind", "Transpose", "Permute", "Expand", "Repeat"),
    *("Cat", "Stack", "AddBackward", "SubBackward", "Neg"),
)

Position = Callable[[Edge], int | None]


def only_rearranges(node: Node) -> bool:
    return node.name() in RESHAPES or node.name() == TRANSPOSE


def survives_backward(edge: Edge) -> bool:
    """Whether `to_parameters` can serve this weight from the user's own graph."""
    while only_rearranges(edge.node) or edge.node.name() == EMBEDDING:
        edge = operand(edge.node, 0)
    return all(
        not inputs_of(node) or only_rearranges(node) or node.name().startswith(_STATELESS)
        for node in walk([edge])
    )


def parameters_below(edge: Edge, position: Position) -> dict[int, Edge]:
    leaves = (Edge(node, 0) for node in walk([edge]) if not inputs_of(node))
    return {at: leaf for leaf in leaves if (at := position(leaf)) is not None}


def to_parameters(edge: Edge, block: Block, position: Position) -> Iterator[tuple[int, Block]]:
    while True:
        node = edge.node
        if node.name() == TRANSPOSE and len(edge.shape) == 2:
            block = block.transposed(edge.shape)
        elif node.name() == EMBEDDING:
            # Position embeddings: every sample looks up the same rows.
            ids = node._saved_indices.flatten().clone().expand(block.count, -1)
            block = lookup(node, ids, block.rows(slice(None)).view(*ids.shape, -1))
        elif not only_rearranges(node):
            break
        edge = operand(node, 0)
    for at, leaf in parameters_below(edge, position).items():
        yield at, block if leaf == edge else _pulled(edge, leaf, block)


def _pulled(edge: Edge, leaf: Edge, block: Block) -> Block:
    def of_sample(gradient: Tensor) -> Tensor:
        limits.check()
        found = pull([(edge, gradient.view(edge.shape).to(edge.dtype))], {leaf})
        return found[leaf] if found else leaf.filled(0)

    if block.size < block.count and block.size * math.prod(leaf.shape) <= CHUNK:
        # Fewer passes than samples give the whole Jacobian.
        units = torch.eye(block.size, device=edge.device)
        jacobian = cache(lambda: wide(torch.stack([of_sample(unit).flatten() for unit in units])))
        return Computed(
            block.count,
            math.prod(leaf.shape),
            leaf.device,
            lambda w: block.rows(w).to(jacobian()) @ jacobian(),
        )

    def rows(which: slice) -> Tensor:
        samples = range(block.count)[which]
        if block.size <= math.prod(leaf.shape):
            return torch.stack([of_sample(gradient) for gradient in block.rows(which)])
        # A small factor of a large weight: form that weight's gradient for one sample at a time.
        return torch.stack([of_sample(block.rows(slice(n, n + 1))[0]) for n in samples])

    return Computed(block.count, math.prod(leaf.shape), leaf.device, rows)


class Tap:
    """Gathers a block per parameter. It changes no gradient and raises nothing into the pass."""

    def __init__(
        self,
        sites: Sequence[SitePlan],
        batch_size: int,
        timed: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._sites, self._batch_size, self._timed = sites, batch_size, timed
        self._uses: dict[int, list[Block]] = defaultdict(list)
        self.operations: dict[int, set[str]] = defaultdict(set)
        self.failures: dict[int, Exception] = {}
        # Whether a block will call nodes that the user's backward pass would have freed.
        self.needs_live_graph = False

    @contextmanager
    def attached(
        self, nodes: Sequence[Node], position: Position, replay: Replay | None = None
    ) -> Iterator[None]:
        with ExitStack() as stack:
            for site in self._sites:
                node = nodes[site.node]
                hook: Any = partial(self._at_site, node, site, position)
                if Edge(node, 0).device.type != "cpu":
                    hook = on_this_threads_behalf(hook)
                stack.enter_context(
                    replay.before(node, hook) if replay else node.register_prehook(hook)
                )
            yield

    def block(self, parameter: int) -> Block | None:
        if parameter in self.failures:
            raise self.failures[parameter]
        return added(self._uses[parameter]) if parameter in self._uses else None

    def _at_site(self, node: Node, site: SitePlan, position: Position, gradients: Any) -> None:
        if all(gradient is None for gradient in gradients):
            return
        try:
            detached = [None if g is None else g.detach() for g in gradients]
            with self._timed():
                block, rule = self._apply_rule(node, site, detached)
            weight = operand(node, site.operand)
            self.needs_live_graph |= not survives_backward(weight)
            for parameter, use in to_parameters(weight, block, position):
                self._uses[parameter].append(use)
                self.operations[parameter].add(rule)
        except Exception as error:
            self.failures |= dict.fromkeys(site.parameters, error.with_traceback(None))

    def _apply_rule(
        self, node: Node, site: SitePlan, gradients: list[Tensor | None]
    ) -> tuple[Block, str]:
        name = node.name()
        operation = name.partition("Backward")[0]
        if name in RULES and list(site.layouts) == [0] and gradients[0] is not None:
            try:
                given = Site(node, site.operand, gradients[0], site.layouts[0], self._batch_size)
                found = RULES[name](given)
            except NotImplementedError:
                pass
            else:
                block = Dense(found.detach()) if isinstance(found, Tensor) else found
                return block, f"the rule for {operation}"
        self.needs_live_graph = True
        block = by_masking(node, site.operand, gradients, site.layouts, self._batch_size)
        return block, f"the generic rule on {operation}"


class SingleTap(Tap):
    """For a call on one sample, which needs no rule: all that reaches a parameter is its own."""

    @contextmanager
    def attached(
        self, nodes: Sequence[Node], position: Position, replay: Replay | None = None
    ) -> Iterator[None]:
        with ExitStack() as stack:
            for site in self._sites:
                stack.enter_context(nodes[site.node].register_hook(partial(self._keep, site)))
            yield

    def _keep(self, site: SitePlan, gradients: Any, _seeds: Any) -> None:
        (parameter,) = site.parameters
        try:
            if (gradient := gradients[site.operand]) is not None:
                self._uses[parameter].append(Dense(gradient.detach().to_dense().clone()[None]))
        except Exception as error:
            self.failures[parameter] = error.with_traceback(None)


def uses_of_parameters(nodes: Sequence[Node], position: Position) -> list[SitePlan]:
    """The sites of a `SingleTap`."""
    return [
        SitePlan(place, index, {}, frozenset({parameter}))
        for place, node in enumerate(nodes)
        for index, edge in operands_of(node).items()
        if (parameter := position(edge)) is not None
    ]
