"""Recognise the terms of a loss: PyTorch's own loss functions, and calls of the user's module."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cockpit.capture.calls import LossCall, autocast
from cockpit.capture.graph import RESHAPES, Edge, Node, edge_of, inputs_of, operand, signed, walk
from cockpit.capture.module_state import ModuleState, sandbox
from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.vectors import wide

_NO_REDUCTION, _MEAN = 0, 1
_ELEMENTWISE: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "NllLossBackward0": (F.nll_loss, ("weight", "ignore_index")),
    "NllLoss2DBackward0": (F.nll_loss, ("weight", "ignore_index")),
    "MseLossBackward0": (F.mse_loss, ()),
    "SmoothL1LossBackward0": (F.smooth_l1_loss, ("beta",)),
    "HuberLossBackward0": (F.huber_loss, ("delta",)),
    "BinaryCrossEntropyBackward0": (F.binary_cross_entropy, ("weight",)),
    "BinaryCrossEntropyWithLogitsBackward0": (
        F.binary_cross_entropy_with_logits,
        ("weight", "pos_weight"),
    ),
}


@dataclass(frozen=True)
class Term:
    """A scalar function of one tensor, the prediction."""

    value: Callable[[Tensor], Tensor]
    # Parts that sum to the value, with the prediction's leading axes, or None if there are none.
    parts: Callable[[Tensor], Tensor | None]


def summands(edge: Edge, weight: float, stop: Callable[[Edge], bool]) -> list[tuple[Edge, float]]:
    """A scalar as a weighted sum of others, up to a constant."""
    found, stack = [], [(edge, weight)]
    while stack:
        edge, weight = stack.pop()
        parts = [] if stop(edge) else list(_linear_operands(edge))
        if parts and all(part.is_scalar for part, _ in parts):
            stack.extend((part, weight * factor) for part, factor in reversed(parts))
        else:
            found.append((edge, weight))
    return found


def _linear_operands(edge: Edge) -> Iterator[tuple[Edge, float]]:
    node = edge.node
    name = node.name()
    kind = name.partition("Backward")[0]
    operands = {i: Edge(*pair) for i, pair in enumerate(node.next_functions) if pair[0] is not None}
    if kind in ("Add", "Sub"):
        second = float(getattr(node, "_saved_alpha", 1)) * (1 if kind == "Add" else -1)
        yield from ((part, second if i else 1.0) for i, part in operands.items())
    elif kind == "Mul" and len(operands) == 1:
        ((i, part),) = operands.items()
        yield part, float(node._saved_self if i else node._saved_other)
    elif name in ("DivBackward0", "DivBackward1") and list(operands) == [0]:
        yield operands[0], float(1 / torch.as_tensor(node._saved_other).cpu().double())
    elif kind == "Neg":
        yield operands[0], -1.0
    elif name in RESHAPES or name in ("MeanBackward0", "SumBackward0"):
        yield operands[0], 1.0


def _below_reduction(edge: Edge) -> tuple[Edge, bool] | None:
    """For `x.mean()` and `x.sum()`: x, and whether it is the mean."""
    name = edge.node.name()
    if name not in ("MeanBackward0", "SumBackward0"):
        return None
    return operand(edge.node, 0), name == "MeanBackward0"


def builtin_term(edge: Edge) -> tuple[Term, Tensor] | None:
    """The term that a node of one of PyTorch's losses computed, and its prediction."""
    node, outer_mean = edge.node, False
    if below := _below_reduction(edge):
        node, outer_mean = below[0].node, below[1]
        while node.name() in RESHAPES:
            node = operand(node, 0).node
    if node.name() not in _ELEMENTWISE or inputs_of(node) != [operand(node, 0)]:
        return None
    function, option_names = _ELEMENTWISE[node.name()]
    options = {name: _saved(node, name) for name in ("target", *option_names)}
    elementwise = partial(function, reduction="none", **options)
    prediction, count = node._saved_self, 1.0
    if node._saved_reduction == _MEAN and function is F.nll_loss:
        count = float(node._saved_total_weight)
    elif node._saved_reduction == _MEAN or (outer_mean and node._saved_reduction == _NO_REDUCTION):
        count = options["target"].numel()
    factor = 1 / count if count else float("nan")

    def parts(x: Tensor) -> Tensor:
        return wide(elementwise(x)) * factor

    return Term(lambda x: wide(elementwise(x)).sum() * factor, parts), prediction


def _saved(node: Node, name: str) -> Any:
    value = getattr(node, f"_saved_{name}")
    if isinstance(value, Tensor):
        return value.detach().clone()
    return signed(value) if isinstance(value, int) else value


def module_term(
    edge: Edge, loss_at: Callable[[Edge], LossCall | None]
) -> tuple[Term, Tensor] | None:
    """The term that the user's loss module computed, and its prediction."""
    reduce: Callable[[Tensor], Tensor] = torch.sum
    call = loss_at(edge)
    if call is None and (below := _below_reduction(edge)):
        call, reduce = loss_at(below[0]), torch.mean if below[1] else torch.sum
    if call is None:
        return None
    predictions = [tensor for tensor in tensors_in(call.arguments) if tensor.requires_grad]
    if len(predictions) != 1:
        return None
    loss = _ModuleLoss(call, reduce)
    return Term(loss.value, loss.parts), predictions[0]


class _ModuleLoss:
    def __init__(self, call: LossCall, reduce: Callable[[Tensor], Tensor]) -> None:
        self._module, self._autocast, self._reduce = call.module, call.autocast, reduce
        self._state = ModuleState(call.module)
        self._recorded = reduce(wide(call.value))
        self._arguments = map_tensors(
            call.arguments, lambda t: _HOLE if t.requires_grad else t.clone()
        )

    def _run(self, prediction: Tensor, row: int | None = None, **attributes: Any) -> Tensor:
        def fill(tensor: Tensor) -> Tensor:
            tensor = prediction if tensor is _HOLE else tensor
            has_rows = row is not None and tensor.shape[:1] == prediction.shape[:1]
            return tensor.narrow(0, row or 0, 1) if has_rows else tensor

        args, kwargs = map_tensors(self._arguments, fill)
        with sandbox(self._state, {}), autocast(self._autocast):
            vars(self._module).update(attributes)
            return wide(self._module(*args, **kwargs))

    def value(self, prediction: Tensor) -> Tensor:
        return self._reduce(self._run(prediction))

    def parts(self, prediction: Tensor) -> Tensor | None:
        if isinstance(getattr(self._module, "reduction", None), str):
            parts = self._run(prediction, reduction="none")
            if parts.ndim and parts.sum() != 0:
                # Class weights and ignored targets change the divisor, and only that.
                return parts * (self._recorded / parts.sum())
        try:
            parts = torch.stack([self._run(prediction, n).sum() for n in range(len(prediction))])
        except Exception:
            return None  # the module cannot take a single row
        for candidate in (parts / len(parts), parts):
            if torch.isclose(candidate.sum(), self._recorded, rtol=1e-4, atol=0):
                return candidate
        return None


_HOLE = torch.empty(0)


def is_function_of(edge: Edge, prediction: Tensor) -> bool:
    """Whether the prediction is the only way from this edge to anything trainable."""
    end = edge_of(prediction)
    return all(inputs_of(node) for node in walk([edge], end.__eq__))
