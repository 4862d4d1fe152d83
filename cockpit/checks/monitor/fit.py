"""How the output is wired into the loss, and how that compares with a constant guess."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.criteria import (
    ClassCriterion,
    Criterion,
    ElementCriterion,
    best_constant,
    difference_below,
)
from cockpit.capture.graph import RESHAPES, Edge, Node, saved, signed
from cockpit.capture.terms import LOSS_FUNCTIONS, NLL
from cockpit.checks.moments import size_of
from cockpit.checks.monitor.step_graph import StepGraph, is_product
from cockpit.vectors import wide

_COMMONEST, _ROWS_SUMMED = 8, 64


class Fit:
    """The constant guess comes from earlier batches, so that it has not seen this one either."""

    def __init__(self) -> None:
        self._earlier: tuple[Tensor, Tensor] | None = None

    def observe(self, graph: StepGraph, scale: float = 1.0) -> dict[str, Any]:
        """`scale` is that of a GradScaler, which is left out of the values."""
        if len(graph.terms) != 1:
            return {"loss_functions": len(graph.terms)}
        (term,) = graph.terms
        found = _targets(term)
        if term.is_known:
            found["fit"] = {
                "kind": term.kind,
                "loss": term.value / scale,
                "baseline": term.score(self._guess(term)) / scale,
                "floor": term.floor / scale,
                "weight": term.weight / scale,
                "rows": term.rows,
            }
        return found

    def _guess(self, term: Criterion) -> Tensor:
        # Sequences differ in length from batch to batch, so only their last axis is kept apart.
        shape = term.shape[2:] if len(term.shape) == 3 else term.shape[1:]
        best, mass = best_constant([term], shape)
        # In examples, whatever the reduction and the loss scale.
        positions = term.shape[1] if len(term.shape) == 3 and term.kind != "classes" else 1
        mass = mass * (term.rows * positions / mass.mean())
        total, count = self._earlier or (best, mass)
        if self._earlier is None or (total.shape, total.device) != (best.shape, best.device):
            total, count = torch.zeros_like(best), torch.zeros_like(mass)
        if bool((best * mass).isfinite().all()):
            self._earlier = total + best * mass, count + mass
        if term.kind in ("classes", "binary"):
            return (total + 0.5) / (count + (len(best) / 2 if term.kind == "classes" else 1))
        return (total / count).where(count > 0, best)


def _targets(term: Criterion) -> dict[str, Any]:
    target = term.target
    if isinstance(term, ClassCriterion):
        found: dict[str, Any] = {}
        if ignored := term.shape.numel() // term.classes - term.rows:
            found["ignored"] = {"count": ignored, "counted": term.rows, "index": term.ignore_index}
        if len(target):
            found["labels"] = _labels(torch.bincount(target, minlength=term.classes))
        return found
    if isinstance(term, ElementCriterion) and term.kind != "binary":
        return {"targets": {**size_of(target), "prediction_rms": size_of(term.prediction)["rms"]}}
    if term.kind == "binary" and not 0 <= (ends := target.aminmax()).min <= ends.max <= 1.001:
        return {"target_range": [float(ends.min), float(ends.max)]}
    if term.kind == "binary" and target.numel() == len(target):
        ones = (target > 0.5).sum()
        return {"labels": _labels(torch.stack([len(target) - ones, ones]))}
    return {}


def _labels(counts: Tensor) -> dict[str, Any]:
    sizes, classes = (part.tolist() for part in counts.topk(min(_COMMONEST, len(counts))))
    commonest = {str(c): int(size) for c, size in zip(classes, sizes, strict=True) if size}
    return {"count": int(counts.sum()), "classes": len(counts), "commonest": commonest}


_DISTANCES = {n for n, own in LOSS_FUNCTIONS.items() if own.kind not in ("classes", "binary")}
_TAKE_NO_PROBABILITIES = {
    "LogSoftmaxBackward0": "cross-entropy",
    "BinaryCrossEntropyWithLogitsBackward0": "binary cross-entropy with logits",
    "NllLossBackward0": "the negative log-likelihood",
    "NllLoss2DBackward0": "the negative log-likelihood",
}
_TAKE_LOGITS = ("LogSoftmaxBackward0", "BinaryCrossEntropyWithLogitsBackward0")
_RANGES = {
    "ReluBackward0": ("ReLU", 0, math.inf),
    "SigmoidBackward0": ("sigmoid", 0, 1),
    "TanhBackward0": ("tanh", -1, 1),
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
            loss = "a sigmoid and binary cross-entropy"
            source = graph.source(graph.data[source.node][0])
        if loss is None:
            continue
        given = _MAKE_PROBABILITIES.get(source.node.name())
        if given is None and source in graph.values and is_distribution(graph.values[source]):
            given = "softmax"
        if given is not None:
            return {"loss": loss, "given": given}
    return None


def is_distribution(values: Tensor) -> bool:
    """Along the last axis. That shows a softmax that is compiled, or written out."""
    values = wide(values)
    if values.ndim < 2 or values.shape[-1] < 2 or values.numel() < 8:
        return False
    return bool(values.min() >= 0) and bool(((values.sum(-1) - 1).abs() < 1e-3).all())


def _past_the_bias(graph: StepGraph, edge: Edge) -> Edge:
    """A linear layer adds it in an operation of its own if its input is not contiguous."""
    is_a_bias = edge.node.name() == "AddBackward0" and graph.weights[edge.node]
    return graph.source(graph.data[edge.node][0]) if is_a_bias and graph.data[edge.node] else edge


def bounded_output(graph: StepGraph) -> dict[str, Any] | None:
    """The last activation keeps logits from going far, or a regression from its targets."""
    if len(graph.terms) != 1:
        return None
    (term,) = graph.terms
    for node in _loss_nodes(graph):
        name, source = node.name(), graph.source(graph.data[node][0]).node.name()
        if source not in _RANGES:
            continue
        activation, low, high = _RANGES[source]
        if name in _TAKE_LOGITS and activation != "sigmoid" and term.kind in ("classes", "binary"):
            return {"activation": activation, "outside": None}
        if name in _DISTANCES:
            outside = ((term.target < low - 0.05) | (term.target > high + 0.05)).float().mean()
            return {"activation": activation, "outside": float(outside)} if outside > 0.1 else None
    return None


def not_log_probabilities(graph: StepGraph) -> dict[str, Any] | None:
    """The negative log-likelihood takes scores whose exponentials sum to 1 over the classes."""
    for node in _loss_nodes(graph):
        if LOSS_FUNCTIONS.get(node.name()) is NLL and (scores := saved(node, "self")) is not None:
            source = _past_the_bias(graph, graph.source(graph.data[node][0])).node
            if scores.ndim < 2:
                continue
            # Other scores may be meant, such as those with a focal factor or a few classes cut off.
            axis = None
            if source.name() == "LogSoftmaxBackward0":
                length = Edge(source, 0).shape[axis := signed(source._saved_dim)]
                is_suspect = scores.shape[1] != length <= scores.numel() // scores.shape[1]
            else:
                is_suspect = is_product(source) or source.name().startswith(("Convolution", "Relu"))
            if is_suspect:
                totals = wide(scores[:_ROWS_SUMMED]).logsumexp(1).exp()
                if (totals - 1).abs().median() > 0.01:
                    return {"total": float(totals.median()), "axis": axis}
    return None


def reshaped_for_the_loss(graph: StepGraph) -> dict[str, Any] | None:
    """A view puts the classes on another axis, which only a permutation can do."""
    for node in _loss_nodes(graph):
        if node.name() == "LogSoftmaxBackward0" and len(after := Edge(node, 0).shape) in (2, 3, 4):
            edge, classes = graph.data[node][0], after[signed(node._saved_dim)]
            while edge.node.name() in RESHAPES and graph.data.get(edge.node):
                edge = graph.data[edge.node][0]
            before, inner = edge.shape, math.prod(after[signed(node._saved_dim) :][1:])
            is_linear = (
                is_product(_past_the_bias(graph, edge).node) and before[-1] == classes and inner > 1
            )
            is_conv = "Convolution" in edge.node.name() and before[1] == classes
            if is_linear or (is_conv and inner != math.prod(before[2:])):
                return {"layer": list(before), "loss": list(after)}
    return None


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
