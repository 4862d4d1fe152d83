"""How the model's output is wired into the loss."""

import math
from itertools import pairwise
from typing import Any

from cockpit.capture.criteria_reader import difference_below
from cockpit.capture.graph import Edge, Node, saved
from cockpit.capture.terms import LOSS_FUNCTIONS
from cockpit.checks.monitor.step_graph import StepGraph
from cockpit.vectors import wide

_DISTANCES = {n for n, own in LOSS_FUNCTIONS.items() if own.kind not in ("classes", "binary")}
_TAKE_NO_PROBABILITIES = {
    "LogSoftmaxBackward0": "cross-entropy",
    "BinaryCrossEntropyWithLogitsBackward0": "binary cross-entropy with logits",
    "NllLossBackward0": "the negative log-likelihood",
    "NllLoss2DBackward0": "the negative log-likelihood",
}
_MAKE_PROBABILITIES = {"SoftmaxBackward0": "softmax", "SigmoidBackward0": "sigmoid"}


def _loss_nodes(graph: StepGraph) -> list[Node]:
    """Those above the last layer, nearest to the loss first."""
    return [n for n in reversed(graph.data) if graph.depth[n] == 0 and graph.data[n]]


def probabilities_as_logits(graph: StepGraph) -> dict[str, Any] | None:
    for node in _loss_nodes(graph):
        operand = graph.data[node][0]
        source = graph.source(operand)
        loss = _TAKE_NO_PROBABILITIES.get(node.name())
        if node.name() == "BinaryCrossEntropyBackward0" and graph.data.get(source.node):
            if source.node.name() != "SigmoidBackward0":
                continue
            loss, source = (
                "a sigmoid and binary cross-entropy",
                graph.source(graph.data[source.node][0]),
            )
        if loss is None:
            continue
        given = _MAKE_PROBABILITIES.get(source.node.name())
        if given is None and source in graph.values and _sums_to_one(graph, source):
            given = "softmax"
        if given is not None:
            return {"loss": loss, "given": given}
    return None


def _sums_to_one(graph: StepGraph, edge: Edge) -> bool:
    """For a softmax that is compiled, or written out."""
    values = wide(graph.values[edge])
    if values.ndim < 2 or values.shape[-1] < 2 or values.numel() < 8:
        return False
    return bool(values.min() >= 0) and bool(((values.sum(-1) - 1).abs() < 1e-3).all())


def broadcast_over_the_batch(graph: StepGraph) -> dict[str, Any] | None:
    """Each prediction is compared with every target."""
    nodes = _loss_nodes(graph)
    differences = set(map(difference_below, nodes))
    for node in nodes:
        operand, name = graph.data[node][0], node.name()
        if name in _DISTANCES or node in differences:
            wanted = operand.shape if name in _DISTANCES else Edge(node, 0).shape
            if operand.node.name() == "ExpandBackward0" and graph.data.get(operand.node):
                operand = graph.data[operand.node][0]
            other = saved(node, "target")
            other_is_repeated = other is None or 0 in other.stride()
        elif name == "MulBackward0" and len(graph.data[node]) == 1:
            wanted = Edge(node, 0).shape
            other = saved(node, "self" if node.next_functions[0][0] is None else "other")
            other_is_repeated = other is not None and other.numel() == math.prod(operand.shape)
            other_is_repeated &= len(wanted) == 2
        else:
            continue
        rows = next((a for a, b in pairwise(wanted) if a == b > 1), None)
        if rows and other_is_repeated and math.prod(wanted) == rows * math.prod(operand.shape):
            return {"prediction": list(operand.shape), "result": list(wanted)}
    return None
