"""The targets of a step, and how the model's loss compares with that of a constant guess."""

from typing import Any

import torch
from torch import Tensor

from cockpit.capture.criteria import ClassCriterion, Criterion, ElementCriterion, best_constant
from cockpit.capture.criteria_reader import criteria
from cockpit.capture.graph import Edge
from cockpit.checks.moments import size_of
from cockpit.checks.monitor.step_graph import StepGraph

_COMMONEST = 8


def terms_of(graph: StepGraph) -> list[Criterion]:
    """The known loss functions in the graph."""
    roots = [Edge(node, 0) for node in graph.data if not graph.consumers[node]]
    return criteria(roots, graph.value_at)


class Fit:
    """The constant guess comes from earlier batches, so that it has not seen this one either."""

    def __init__(self) -> None:
        self._earlier: tuple[Tensor, Tensor] | None = None

    def observe(self, graph: StepGraph, scale: float = 1.0) -> dict[str, Any]:
        """`scale` is that of a GradScaler, which is left out of the values."""
        terms = terms_of(graph)
        if len(terms) != 1:
            return {}
        (term,) = terms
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
    if isinstance(term, ClassCriterion) and len(target):
        return {"labels": _labels(torch.bincount(target, minlength=term.classes))}
    if isinstance(term, ElementCriterion) and term.kind != "binary":
        return {"targets": {**size_of(target), "prediction_rms": size_of(term.prediction)["rms"]}}
    if term.kind == "binary" and target.numel() == len(target):
        ones = (target > 0.5).sum()
        return {"labels": _labels(torch.stack([len(target) - ones, ones]))}
    return {}


def _labels(counts: Tensor) -> dict[str, Any]:
    sizes, classes = (part.tolist() for part in counts.topk(min(_COMMONEST, len(counts))))
    commonest = {str(c): int(size) for c, size in zip(classes, sizes, strict=True) if size}
    return {"count": int(counts.sum()), "classes": len(counts), "commonest": commonest}
