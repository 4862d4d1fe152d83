"""The terms that are added up to the loss, and those of them that no gradient leaves."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture.graph import CHECKPOINT, Edge, Node, inputs_of, leaf_of, walk
from cockpit.checks.monitor.step_graph import StepGraph
from cockpit.threads import patched

_OPERANDS, _LARGEST = "cockpit.operands", "cockpit.largest_score"
_SUMS = ("AddBackward0", "AddBackward1", "SubBackward0", "SubBackward1", "RsubBackward1")
_LINEAR = (
    *_SUMS,
    "_DDPSink",
    *(
        f"{name}Backward"
        for name in ("Mul", "Div", "Neg", "ToCopy", "Mean", "Sum", "Squeeze", "Clone")
    ),
)
_OPERATORS = [f"__{side}{name}__" for side in ("", "r", "i") for name in ("add", "sub")]
_STEPS_WATCHED = 4


def _noting(operator: Any, a: Any, b: Any) -> Any:
    """The graph does not keep what was added, so the node is told."""
    is_scalar = type(a) is Tensor and a.numel() == 1
    if not is_scalar or not (type(b) in (int, float) or (type(b) is Tensor and b.numel() == 1)):
        return operator(a, b)
    operands = [
        (t.grad_fn, t.detach().clone()) if isinstance(t, Tensor) else (None, t) for t in (a, b)
    ]
    result = operator(a, b)
    node: Node = result.grad_fn if type(result) is Tensor else None
    if node is not None:
        node.metadata[_OPERANDS] = operands
    return result


def _checking(name: str, function: Any, *args: Any, **kwargs: Any) -> Any:
    """These take log-probabilities along their last axis, and leave no node of their own."""
    result = function(*args, **kwargs)
    scores = args[0] if args else None
    if type(scores) is Tensor and type(result) is Tensor and (node := result.grad_fn) is not None:
        node.metadata[_LARGEST] = name, scores.detach().max()  # type: ignore[index]
    return result


def _positive_scores(graph: StepGraph) -> dict[str, Any] | None:
    """No logarithm of a probability is above zero."""
    for node in graph.data:
        name, largest = (
            node.metadata.get(_LARGEST, (None, 0)) if not graph.depth[node] else (None, 0)
        )
        if largest > 1e-3:
            return {"loss": name, "largest": float(largest)}
    return None


class Terms:
    """Watches the code of the loss for a few steps, for what its graph does not keep.

    Sums are watched only where the graph shows a term without a gradient. Most of those are
    constants, such as the 0 with which Python's `sum` starts.
    """

    def __init__(self) -> None:
        self._steps_left, self._is_wanted, self._has_sums = _STEPS_WATCHED + 1, False, False
        self._watch: ExitStack | None = None

    def start(self) -> None:
        """At a forward pass of a step that will be inspected."""
        if self._is_wanted and self._watch is None:
            self._watch = stack = ExitStack()
            for name in ("kl_div", "ctc_loss"):
                stack.enter_context(patched(torch, name, partial(_checking, name), everywhere=True))
            for name in _OPERATORS if self._has_sums else ():
                stack.enter_context(patched(Tensor, name, _noting, everywhere=True))

    def stop(self) -> None:
        if self._watch is not None:
            stack, self._watch = self._watch, None
            stack.close()

    def observe(self, graph: StepGraph, optimized: Collection[Any]) -> dict[str, Any] | None:
        """Their number, and the values of those without a gradient, where they were noted."""
        if not self._steps_left:
            return None
        live: set[Node] = set()
        for node in graph.nodes:
            leaf = leaf_of(node)
            learns = isinstance(leaf, nn.Parameter) or (leaf is not None and leaf in optimized)
            if learns or node.name() == CHECKPOINT or any(e.node in live for e in inputs_of(node)):
                live.add(node)
        sums = list(_sums(graph, live))
        lacking = [node for node in sums if sum(e.node in live for e in inputs_of(node)) < 2]
        noted = [operand for node in lacking for operand in node.metadata.get(_OPERANDS, ())]
        self._steps_left, self._has_sums = self._steps_left - 1, bool(lacking)
        # Compiled code would compile again.
        self._is_wanted = bool(self._steps_left) and not graph.compiled
        values = [float(value) for source, value in noted if source not in live]
        found = {"count": len(sums) + 1, "without_gradient": len(lacking), "values": values}
        return found | {"positive": _positive_scores(graph)}


def _sums(graph: StepGraph, live: set[Node]) -> Iterator[Node]:
    """Of scalars, between the loss and the first operation that is not linear."""

    def ends(edge: Edge) -> bool:
        name = edge.node.name()
        is_product = name.startswith(("Mul", "Div")) and len(inputs_of(edge.node)) > 1
        return not edge.is_scalar or is_product or not name.startswith(_LINEAR)

    return (node for node in walk(graph.tops, ends) if node.name() in _SUMS and node in live)
