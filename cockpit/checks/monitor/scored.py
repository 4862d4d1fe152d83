"""The labels as the loss sees them, read from its gradient during the user's own pass.

The gradient of a position's logits is zero if the position is ignored, and lowest at its label.
That holds however the loss slices, shifts or masks.
"""

from contextlib import ExitStack
from typing import Any

from torch import Tensor

from cockpit.capture.calls import Call
from cockpit.capture.criteria import Criterion
from cockpit.capture.graph import Edge, inputs_of
from cockpit.checks.monitor.guard import Guard
from cockpit.checks.monitor.step_graph import StepGraph
from cockpit.checks.sequences import as_tokens
from cockpit.transfers import Reading


class Scored:
    """Attributes have an entry for each position of the output, once the pass has run.

    Attributes:
        call: The one that made the output, if that is known.
        labels: Numbers that are equal where the targets are.
    """

    def __init__(self, graph: StepGraph, guard: Guard, stack: ExitStack) -> None:
        self.labels: Tensor | None = None
        self.counted: Tensor | None = None
        self.call: Call | None = next(iter(graph.calls()), None)
        term = max(graph.terms, key=lambda term: term.shape.numel(), default=None)
        self._classes = term.classes if term and term.kind == "classes" else None
        self._target = None if term is None or self._classes else term.target
        if (found := self._output(graph, term)) is not None:
            edge, shape = found

            def hook(gradients: Any) -> None:
                if (gradient := gradients[edge.slot]) is not None:
                    guard("labels", self._read, gradient, shape)

            stack.callback(edge.node.register_prehook(hook).remove)

    def _output(self, graph: StepGraph, term: Criterion | None) -> tuple[Edge, Any] | None:
        used = {edge for node in graph.nodes for edge in inputs_of(node)}
        scored = {
            edge: output
            for edge, output in graph.outputs.items()
            if edge in used and len(output.shape) in (2, 3)
            if self._classes is None or self._classes in output.shape[1:]
        }
        if scored:
            self.call = [*scored.values()][-1].call
            # Of several heads, the experiments watch the first.
            own = (edge for edge, output in scored.items() if output.call is self.call)
            edge = min(own, key=lambda edge: scored[edge].position)
            return edge, scored[edge].shape
        # The model keeps its logits to itself.
        for node in reversed(graph.nodes) if term is not None and self._classes else ():
            if node.name() == "LogSoftmaxBackward0" and graph.data.get(node):
                edge = graph.source(graph.data[node][0])
                return (edge, edge.shape) if self._classes in edge.shape[1:] else None
        return None

    def _read(self, gradient: Tensor, shape: tuple[int, ...]) -> None:
        gradient = gradient.detach().reshape(shape)
        axis = 1 if self._classes not in (None, shape[-1]) else -1
        (low, lowest), (high, highest) = gradient.min(axis), gradient.max(axis)
        # A loss may push a label down, as for a rejected answer.
        picked = lowest if self._classes else lowest.where(-low >= 0.9 * high, highest)
        self.counted, self.labels = Reading([(low != 0) | (high != 0), picked]).values
        if self._target is not None:
            fits = self._target.shape == gradient.shape
            self.labels = as_tokens(self._target) if fits else None
