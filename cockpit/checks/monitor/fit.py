"""The targets of a step, and how the model's loss compares with that of a constant guess."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cockpit.capture.graph import Node, signed
from cockpit.checks.monitor.moments import first_rows, is_plain, moments
from cockpit.checks.monitor.step_graph import StepGraph, saved
from cockpit.checks.monitor.wiring import DISTANCES, loss_nodes, size_of_difference
from cockpit.vectors import wide

_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "smooth_l1": F.smooth_l1_loss,
    "huber": F.huber_loss,
    "binary": lambda p, y: F.binary_cross_entropy_with_logits(p.logit(1e-7), y),
}
_COMMONEST = 8


class Term(NamedTuple):
    """For the kind "classes", the prediction is the log-probability of each label."""

    kind: str
    prediction: Tensor
    target: Tensor
    classes: int = 0


def terms_of(graph: StepGraph) -> list[Term]:
    """The known loss functions in the graph."""
    found = (_term(graph, node) for node in loss_nodes(graph))
    return [term for term in found if term is not None and is_plain(term.target)]


def _term(graph: StepGraph, node: Node) -> Term | None:
    name, operand = node.name(), graph.data[node][0]
    source = graph.source(operand).node
    if name in ("NllLossBackward0", "NllLoss2DBackward0"):
        scores, labels = saved(node, "self"), saved(node, "target")
        if scores is None or labels is None or scores.ndim < 2:
            return None
        counted = labels != signed(node._saved_ignore_index)
        chosen = scores.gather(1, (labels * counted).long().unsqueeze(1)).squeeze(1)
        return Term("classes", wide(chosen[counted]), labels[counted].long(), scores.shape[1])
    if name == "MulBackward0" and source.name() == "LogSoftmaxBackward0":
        return _with_one_hot_labels(node, saved(source, "result"))
    if name in DISTANCES or name.startswith("BinaryCrossEntropy"):
        prediction, target = saved(node, "self"), saved(node, "target")
        if prediction is None or target is None or len(graph.data[node]) > 1:
            return None
        prediction, target = wide(first_rows(prediction)), wide(first_rows(target))
        prediction = prediction.sigmoid() if "WithLogits" in name else prediction
        return Term(DISTANCES.get(name, "binary"), prediction, target)
    if (size := size_of_difference(graph, node)) is not None:
        output, difference = graph.value_at(operand), saved(size, "self")
        if output is None or difference is None or output.shape != difference.shape:
            return None
        output, difference = wide(first_rows(output)), wide(first_rows(difference))
        target = output + difference if node.next_functions[0][0] is None else output - difference
        return Term("l1" if size.name() == "AbsBackward0" else "mse", output, target)
    return None


def _with_one_hot_labels(node: Node, scores: Tensor | None) -> Term | None:
    shares = saved(node, "self" if node.next_functions[0][0] is None else "other")
    if scores is None or shares is None or shares.shape != scores.shape or scores.ndim != 2:
        return None
    largest, labels = shares.max(1)
    if not bool((largest > 0.5).all()):
        return None
    return Term("classes", wide(scores.gather(1, labels[:, None])[:, 0]), labels, scores.shape[1])


class Fit:
    """The constant guess comes from earlier looks, so that it has not seen this batch either."""

    def __init__(self) -> None:
        self._sum: Tensor | None = None
        self._count = 0

    def observe(self, graph: StepGraph) -> dict[str, Any]:
        terms = terms_of(graph)
        if len(terms) != 1:
            return {}
        kind, prediction, target, classes = terms[0]
        found: dict[str, Any] = {}
        if kind == "classes":
            counts = torch.bincount(target, minlength=classes).float()
            earlier = self._remember(counts, len(target))[0] + 0.5
            loss, baseline = -prediction.mean(), -(earlier / earlier.sum()).log()[target].mean()
            found["labels"] = _labels(counts)
        else:
            prediction, target = torch.atleast_1d(prediction, target)
            guess = self._mean(target, smoothed=kind == "binary").expand_as(target)
            loss, baseline = _LOSSES[kind](prediction, target), _LOSSES[kind](guess, target)
            if kind != "binary":
                found["targets"] = {**moments(target), "prediction_rms": moments(prediction)["rms"]}
            elif target.numel() == len(target):
                ones = (target > 0.5).sum()
                found["labels"] = _labels(torch.stack([len(target) - ones, ones]))
        found["fit"] = {
            "kind": kind,
            "loss": float(loss),
            "baseline": float(baseline),
            "rows": len(target),
        }
        return found

    def _mean(self, target: Tensor, smoothed: bool) -> Tensor:
        # Sequences differ in length from batch to batch, so only their last axis is kept apart.
        table = target.flatten(0, -2) if target.ndim == 3 else target
        total, count = self._remember(table.sum(0), len(table))
        if smoothed:
            return (total + 0.5) / (count + 1)
        return total / count if count else table.mean(0)

    def _remember(self, total: Tensor, count: int) -> tuple[Tensor, int]:
        """Returns the sums before this batch."""
        earlier, seen = self._sum, self._count
        if earlier is None or (earlier.shape, earlier.device) != (total.shape, total.device):
            earlier, seen = torch.zeros_like(total), 0
        if bool(total.isfinite().all()):
            self._sum, self._count = earlier + total, seen + count
        return earlier, seen


def _labels(counts: Tensor) -> dict[str, Any]:
    sizes, classes = (part.tolist() for part in counts.topk(min(_COMMONEST, len(counts))))
    commonest = {str(c): int(size) for c, size in zip(classes, sizes, strict=True) if size}
    return {"count": int(counts.sum()), "classes": len(counts), "commonest": commonest}
