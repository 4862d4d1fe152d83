"""Recognise the terms of a loss: PyTorch's own loss functions, and calls of the user's module."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cockpit.capture.calls import LossCall, autocast
from cockpit.capture.graph import (
    RESHAPES,
    Edge,
    Node,
    edge_of,
    inputs_of,
    operand,
    operands_of,
    pull,
    saved,
    signed,
    walk,
)
from cockpit.capture.sandbox import Sandbox
from cockpit.capture.snapshot import Snapshot
from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.errors import raise_if_exhausted
from cockpit.vectors import wide, widest

_HOLE = torch.empty(0, device="cpu")  # marks the prediction's place among a loss module's arguments
_FACTOR = "cockpit.factor"
MEAN = 1
SELECTIONS = ("Slice", "Select", "Index", "MaskedSelect", "Transpose", "T")
_LINEAR = ("Mean", "Sum", "Mul", "Neg", *SELECTIONS)
_MASKS = ("Where", "MaskedFill")


class LossFunction(NamedTuple):
    """`options` are the arguments that its node saves."""

    kind: str
    function: Callable[..., Tensor]
    options: tuple[str, ...] = ()


NLL = LossFunction("classes", F.nll_loss, ("weight", "ignore_index"))
MSE, L1 = LossFunction("mse", F.mse_loss), LossFunction("l1", F.l1_loss)
LOSS_FUNCTIONS = {
    "NllLossBackward0": NLL,
    "NllLoss2DBackward0": NLL,
    "MseLossBackward0": MSE,
    "SmoothL1LossBackward0": LossFunction("smooth_l1", F.smooth_l1_loss, ("beta",)),
    "HuberLossBackward0": LossFunction("huber", F.huber_loss, ("delta",)),
    "BinaryCrossEntropyBackward0": LossFunction("binary", F.binary_cross_entropy, ("weight",)),
    "BinaryCrossEntropyWithLogitsBackward0": LossFunction(
        "binary", F.binary_cross_entropy_with_logits, ("weight", "pos_weight")
    ),
}


class Term(NamedTuple):
    """A scalar function of one tensor, the prediction."""

    value: Callable[[Tensor], Tensor]
    # Parts that sum to the value, with the prediction's leading axes, or None if there are none.
    parts: Callable[[Tensor], Tensor | None]
    # For a prediction of log-probabilities, the value as a function of logits.
    of_logits: Callable[[Tensor], Tensor] | None = None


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
    name, operands = node.name(), operands_of(node)
    if name in RESHAPES or name in ("MeanBackward0", "SumBackward0"):
        yield operands[0], 1.0
    elif all(part.is_scalar for part in operands.values()) and not name.startswith(_MASKS):
        for position, part in operands.items():
            if (factor := constant_factor(node, position, len(operands))) is not None:
                yield part, _as_number(node, factor)


def _as_number(node: Node, factor: Tensor | float) -> float:
    """A node's only factor on an accelerator, such as a loss scale, is read once."""
    if not isinstance(factor, Tensor) or factor.is_cpu:
        return float(factor)
    if _FACTOR not in node.metadata:
        node.metadata[_FACTOR] = float(factor)
    return node.metadata[_FACTOR]


def _is_linear(node: Node) -> bool:
    """Whether the node is a linear function of its one trainable operand."""
    name, operands = node.name(), inputs_of(node)
    if name.startswith("DivBackward"):
        return operands == [operand(node, 0)]
    return len(operands) == 1 and (name in RESHAPES or name.partition("Backward")[0] in _LINEAR)


def _reduction(top: Edge, is_loss: Callable[[Edge], bool]) -> tuple[Edge, Tensor | float] | None:
    """The loss function below means, sums and masks, and the weight that they give its elements."""
    edge, is_even = top, True
    while not is_loss(edge):
        if not _is_linear(edge.node):
            return None
        is_even &= edge.node.name() in RESHAPES or edge.node.name().startswith(("Mean", "Sum"))
        (edge,) = inputs_of(edge.node)
    if edge == top:
        return edge, 1.0
    with torch.no_grad():
        weights = wide(pull([(top, top.filled(1))], {edge})[edge])
    if not weights.is_cpu:  # To see whether they are equal would take a wait.
        return edge, weights.flatten()[0] if is_even and weights.numel() else weights
    first = weights.flatten()[:1]
    return edge, float(first) if len(first) and bool((weights == first).all()) else weights


def _total(values: Tensor, weights: Tensor | float) -> Tensor:
    is_one = isinstance(weights, float) or not weights.ndim
    return values.sum() * weights if is_one else (values * weights).sum()


def builtin_term(edge: Edge) -> tuple[Term, Tensor] | None:
    """The term that a node of one of PyTorch's losses computed, and its prediction."""
    found = _reduction(edge, lambda below: below.node.name() in LOSS_FUNCTIONS)
    if found is None or inputs_of(found[0].node) != [operand(found[0].node, 0)]:
        return None
    (node, _), weights = found
    _, function, option_names = LOSS_FUNCTIONS[node.name()]
    options = {name: _saved(node, name) for name in ("target", *option_names)}
    elementwise = partial(function, reduction="none", **options)
    if node._saved_reduction == MEAN:
        count = node._saved_total_weight if function is F.nll_loss else options["target"].numel()
        if isinstance(count, Tensor) and not count.is_cpu:
            weights = weights / wide(count.detach())
        else:
            weights = weights / float(count) if count else math.nan
    on_logits: Any = partial(F.cross_entropy, reduction="none", **options)
    term = Term(
        lambda x: _total(wide(elementwise(x)), weights),
        lambda x: wide(elementwise(x)) * weights,
        (lambda x: _total(wide(on_logits(x)), weights)) if function is F.nll_loss else None,
    )
    return term, node._saved_self


def with_its_softmax(
    term: Term, prediction: Edge, is_output: Callable[[Edge], bool]
) -> tuple[Callable[[Tensor], Tensor], Edge]:
    """The term's value and its argument. A cross-entropy stays whole, so that it can be sliced."""
    edge, shape, dtype, of_logits = prediction, prediction.shape, prediction.dtype, term.of_logits
    while edge.node.name().startswith(("View", "Clone")) and not is_output(edge):
        edge = operand(edge.node, 0)
    if of_logits is None or is_output(edge) or edge.node.name() != "LogSoftmaxBackward0":
        return term.value, prediction
    if edge.shape[:2] != shape[:2] or signed(edge.node._saved_dim) % len(edge.shape) != 1:
        return term.value, prediction
    return lambda x: of_logits(x.to(dtype).reshape(shape)), operand(edge.node, 0)


def _saved(node: Node, name: str) -> Any:
    value = getattr(node, f"_saved_{name}")
    if isinstance(value, Tensor):
        return value.detach().clone()
    return signed(value) if isinstance(value, int) else value


def constant_factor(node: Node, position: int, operands: int) -> Tensor | float | None:
    """By which an elementwise operation multiplies an operand, if that is a constant."""
    kind = node.name().partition("Backward")[0]
    if kind in ("Add", "Sub"):
        second = float(getattr(node, "_saved_alpha", 1)) * (1 if kind == "Add" else -1)
        return second if position else 1.0
    if kind == "Neg":
        return -1.0
    if kind in ("Mul", "Dot") and operands == 1:
        return _constant(node, "self" if position else "other" if kind == "Mul" else "tensor")
    if node.name() in ("DivBackward0", "DivBackward1") and (position, operands) == (0, 1):
        divisor = _constant(node, "other")
        if isinstance(divisor, Tensor):
            return 1 / (wide(divisor) if divisor.ndim else divisor.to(widest(divisor.device)))
        return 1 / divisor if divisor else None
    if kind in _MASKS:
        mask = saved(node, "condition" if kind == "Where" else "mask")
        return mask if mask is None or (kind == "Where") != bool(position) else ~mask
    return None


def _constant(node: Node, name: str) -> Tensor | float | None:
    is_number = not hasattr(type(node), f"_raw_saved_{name}")
    return float(getattr(node, f"_saved_{name}")) if is_number else saved(node, name)


def module_term(
    edge: Edge, loss_at: Callable[[Edge], LossCall | None]
) -> tuple[Term, Tensor] | None:
    """The term that the user's loss module computed, and its prediction."""
    found = _reduction(edge, lambda below: loss_at(below) is not None)
    if found is None or (call := loss_at(found[0])) is None:
        return None
    predictions = [tensor for tensor in tensors_in(call.arguments) if tensor.requires_grad]
    if len(predictions) != 1:
        return None
    loss = _ModuleLoss(call, found[1])
    return Term(loss.value, loss.parts), predictions[0]


class _ModuleLoss:
    def __init__(self, call: LossCall, weights: Tensor | float) -> None:
        self._module, self._autocast, self._weights = call.module, call.autocast, weights
        self._state = call.state or Snapshot([call.module])
        self._unreduced = call.value.numel() > 1
        self._recorded = _total(wide(call.value), weights)
        self._arguments = map_tensors(
            call.arguments, lambda t: _HOLE if t.requires_grad else t.clone()
        )

    def _run(self, prediction: Tensor, row: int | None = None, **attributes: Any) -> Tensor:
        def fill(tensor: Tensor) -> Tensor:
            tensor = prediction if tensor is _HOLE else tensor
            has_rows = row is not None and tensor.shape[:1] == prediction.shape[:1]
            return tensor.narrow(0, row or 0, 1) if has_rows else tensor

        args, kwargs = map_tensors(self._arguments, fill)
        with Sandbox(self._state), autocast(self._autocast):
            vars(self._module).update(attributes)
            return wide(self._module(*args, **kwargs))

    def value(self, prediction: Tensor) -> Tensor:
        return _total(self._run(prediction), self._weights)

    def parts(self, prediction: Tensor) -> Tensor | None:
        if self._unreduced:
            return self._run(prediction) * self._weights
        if isinstance(getattr(self._module, "reduction", None), str):
            parts = self._run(prediction, reduction="none")
            if parts.ndim and parts.sum() != 0:
                # Class weights and ignored targets change the divisor, and only that.
                return parts * (self._recorded / parts.sum())
        try:
            parts = torch.stack([self._run(prediction, n).sum() for n in range(len(prediction))])
        except Exception as error:
            raise_if_exhausted(error)
            return None  # the module cannot take a single row
        for candidate in (parts * self._weights / len(parts), parts * self._weights):
            if torch.isclose(candidate.sum(), self._recorded, rtol=1e-4, atol=0):
                return candidate
        return None


def is_function_of(edge: Edge, prediction: Tensor) -> bool:
    """Whether the prediction is the only way from this edge to anything trainable."""
    end = edge_of(prediction)
    return all(inputs_of(node) for node in walk([edge], end.__eq__))
