"""Run the self-check on the user's own graph, before their backward pass frees it.

That is for weights which meet the samples outside of any call, as they do in a derivative by the
input. A replay has only an expansion of such code, in which no layer is to be seen. The nodes are
called by hand, which fires none of the user's hooks and frees nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.graph import (
    Edge,
    Leaves,
    Node,
    call_node,
    edge_of,
    inputs_of,
    pull,
    unpack_hooks,
    walk,
)
from cockpit.capture.groups import RowSource
from cockpit.capture.micro_batch import MicroBatch
from cockpit.capture.replay import Replay, Row
from cockpit.capture.step import CapturedStep

# Their backward formulas may overwrite what they saved.
_FUSED = ("Rnn", "Lstm", "CppNode", "DifferentiableGraph")


def can_be_called_by_hand(root: Edge) -> bool:
    return not any(
        hasattr(node, "_forward_cls") or any(map(node.name().count, _FUSED)) or unpack_hooks(node)
        for node in walk([root])
    )


@contextmanager
def _added(hooks: list[Any], hook: Any) -> Iterator[None]:
    hooks.append(hook)
    try:
        yield
    finally:
        hooks.remove(hook)


class UsersGraph(Replay):
    """Takes the place of a replay."""

    def __init__(
        self, step: CapturedStep, batch: MicroBatch, loss: Tensor, edges: Mapping[RowSource, Edge]
    ) -> None:
        super().__init__(step, batch, second_order=False)
        self.weights = list(step.parameters)
        Leaves.__init__(self, self.weights)
        self._before: dict[Node, list[Any]] = defaultdict(list)
        self._after: dict[Node, list[Any]] = defaultdict(list)
        with torch.enable_grad():
            self.loss = loss.sum() / step.scale
        leaves = (Edge(node, 0) for node in walk([edge_of(self.loss)]) if not inputs_of(node))
        self._ends = dict.fromkeys(filter(self.is_parameter, leaves))
        self.active = sorted(self.position(leaf) or 0 for leaf in self._ends)
        self.has_penalty, self.entangled = batch.objective.has_penalty, batch.objective.entangled
        for source, edge in edges.items():
            self.add_top(source, edge)
            self.add_row(Row(edge, source.shape))
        self.row_gradients = self.differentiate([self.loss], [loss.new_full((), step.scale)])[1]

    def before(self, node: Node, hook: Callable[..., Any]) -> AbstractContextManager[Any]:
        return _added(self._before[node], hook)

    def after(self, node: Node, hook: Callable[..., Any]) -> AbstractContextManager[Any]:
        return _added(self._after[node], hook)

    def grad(
        self,
        outputs: Sequence[Any],
        inputs: Sequence[Any],
        seeds: Sequence[Tensor],
        **options: bool,
    ) -> Sequence[Tensor | None]:
        arrived: dict[Edge, Tensor | None] = dict.fromkeys(map(_as_edge, inputs))

        def call(node: Node, gradients: Sequence[Any]) -> Sequence[Tensor | None]:
            for slot, gradient in enumerate(gradients):
                if Edge(node, slot) in arrived:
                    arrived[Edge(node, slot)] = gradient
            for hook in self._before.get(node, ()):
                gradients = hook(tuple(gradients)) or gradients
            results = call_node(node, gradients)
            for hook in self._after.get(node, ()):
                results = hook(tuple(results), gradients) or results
            return results

        with torch.set_grad_enabled(options.get("create_graph", False)):
            arrived |= pull(zip(map(_as_edge, outputs), seeds, strict=True), self._ends, call)
        return [arrived[_as_edge(wanted)] for wanted in inputs]


def _as_edge(place: Any) -> Edge:
    return edge_of(place) if isinstance(place, Tensor) else Edge(place.node, place.output_nr)
