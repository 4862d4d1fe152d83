"""Recognise the terms of a loss: PyTorch's own loss functions, and calls of the user's module."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cockpit.capture.calls import LossCall, autocast
from cockpit.capture.criteria import (
    ClassCriterion,
    Criterion,
    ElementCriterion,
    Factors,
    Picks,
    product,
)
from cockpit.capture.graph import (
    RESHAPES,
    Edge,
    Node,
    edge_of,
    inputs_of,
    leading_to,
    leaf_of,
    operand,
    pull,
    saved,
    signed,
    unpack_hooks,
    walk,
)
from cockpit.capture.sandbox import Sandbox
from cockpit.capture.snapshot import Snapshot
from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.vectors import wide

_HOLE = torch.empty(0)  # marks the prediction's place among a loss module's arguments
_MEAN = 1
_SELECTIONS = ("Slice", "Select", "Index", "MaskedSelect", "Transpose", "T")
_LINEAR = ("Mean", "Sum", "Mul", "Neg", *_SELECTIONS)
_LAYERS = ("Addmm", "Mm", "Linear", "Convolution", "Embedding", "MkldnnRnnLayer", "CudnnRnn")
_LOG_SOFTMAX = "LogSoftmaxBackward0"


class LossFunction(NamedTuple):
    """`options` are the arguments that its node saves."""

    kind: str
    function: Callable[..., Tensor]
    options: tuple[str, ...] = ()


_NLL = LossFunction("classes", F.nll_loss, ("weight", "ignore_index"))
_MSE, _L1 = LossFunction("mse", F.mse_loss), LossFunction("l1", F.l1_loss)
LOSS_FUNCTIONS = {
    "NllLossBackward0": _NLL,
    "NllLoss2DBackward0": _NLL,
    "MseLossBackward0": _MSE,
    "SmoothL1LossBackward0": LossFunction("smooth_l1", F.smooth_l1_loss, ("beta",)),
    "HuberLossBackward0": LossFunction("huber", F.huber_loss, ("delta",)),
    "BinaryCrossEntropyBackward0": LossFunction("binary", F.binary_cross_entropy, ("weight",)),
    "BinaryCrossEntropyWithLogitsBackward0": LossFunction(
        "binary", F.binary_cross_entropy_with_logits, ("weight", "pos_weight")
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


def _is_linear(node: Node) -> bool:
    """Whether the node is a linear function of its one trainable operand."""
    name, operands = node.name(), inputs_of(node)
    if name.startswith("DivBackward"):
        return operands == [operand(node, 0)]
    return len(operands) == 1 and (name in RESHAPES or name.partition("Backward")[0] in _LINEAR)


def _reduction(top: Edge, is_loss: Callable[[Edge], bool]) -> tuple[Edge, Tensor | float] | None:
    """The loss function below means, sums and masks, and the weight that they give its elements."""
    edge = top
    while not is_loss(edge):
        if not _is_linear(edge.node):
            return None
        (edge,) = inputs_of(edge.node)
    if edge == top:
        return edge, 1.0
    with torch.no_grad():
        weights = wide(pull([(top, top.filled(1))], {edge})[edge])
    first = weights.flatten()[:1]
    return edge, float(first) if len(first) and bool((weights == first).all()) else weights


def _total(values: Tensor, weights: Tensor | float) -> Tensor:
    return values.sum() * weights if isinstance(weights, float) else (values * weights).sum()


def builtin_term(edge: Edge) -> tuple[Term, Tensor] | None:
    """The term that a node of one of PyTorch's losses computed, and its prediction."""
    found = _reduction(edge, lambda below: below.node.name() in LOSS_FUNCTIONS)
    if found is None or inputs_of(found[0].node) != [operand(found[0].node, 0)]:
        return None
    (node, _), weights = found
    _, function, option_names = LOSS_FUNCTIONS[node.name()]
    options = {name: _saved(node, name) for name in ("target", *option_names)}
    elementwise = partial(function, reduction="none", **options)
    if node._saved_reduction == _MEAN:
        count = node._saved_total_weight if function is F.nll_loss else options["target"].numel()
        weights = weights / float(count) if count else math.nan
    term = Term(
        lambda x: _total(wide(elementwise(x)), weights), lambda x: wide(elementwise(x)) * weights
    )
    return term, node._saved_self


def _saved(node: Node, name: str) -> Any:
    value = getattr(node, f"_saved_{name}")
    if isinstance(value, Tensor):
        return value.detach().clone()
    return signed(value) if isinstance(value, int) else value


def criteria(roots: Sequence[Edge], value_at: Callable[[Edge], Tensor | None]) -> list[Criterion]:
    """The loss functions above the model's last layer. Reading them runs none of the user's code.

    `value_at` gives the prediction in `prediction - target`, which the graph does not keep.
    """
    nodes = walk(roots)
    inside: set[Node] = set()
    for node in reversed(nodes):
        if node in inside or node.name().partition("Backward")[0] in _LAYERS:
            inside.update(edge.node for edge in inputs_of(node))
    nodes = [node for node in nodes if node not in inside]
    ends = {node: end for node in nodes if (end := _compared_at(node)) is not None}
    groups: dict[Node, list[Node]] = defaultdict(list)
    for node, end in ends.items():
        groups[end].append(node)
    with torch.no_grad():
        weights = _Weights(roots, nodes, ends)
        found = []
        for end, group in groups.items():
            if end.name() == _LOG_SOFTMAX or LOSS_FUNCTIONS.get(group[0].name()) is _NLL:
                criterion: Criterion | None = _class_criterion(group, weights)
            else:
                known = weights.of(group[0]) if len(group) == 1 else None
                criterion = _element_criterion(group[0], known, value_at)
            if criterion is not None:
                criterion.is_root = not weights.under_root.isdisjoint(group)
                found.append(criterion)
    return found


def difference_below(node: Node) -> Node | None:
    """The node of `prediction - target`, if this one squares it or drops its sign."""
    name, operands = node.name(), inputs_of(node)
    squares = name == "PowBackward0" and node._saved_exponent == 2
    times_itself = name == "MulBackward0" and operands[1:] == operands[:1]
    if not (squares or times_itself or name == "AbsBackward0"):
        return None
    below = operands[0].node
    return below if below.name() == "SubBackward0" and len(inputs_of(below)) == 1 else None


def _compared_at(node: Node) -> Node | None:
    """For a node that scores a prediction, the one that it shares with the rest of its loss."""
    name = node.name()
    if LOSS_FUNCTIONS.get(name) is _NLL:
        return _unshaped(operand(node, 0))
    if name in LOSS_FUNCTIONS or name == _LOG_SOFTMAX:
        return node
    if name in ("GatherBackward0", "IndexBackward0") and not unpack_hooks(node):
        below = operand(node, 0)
        if (source := _unshaped(below)).name() != _LOG_SOFTMAX:
            return None
        indices = getattr(node, "_saved_indices", None)
        picks = indices is None or sum(i is not None for i in indices) == len(below.shape)
        return source if picks else None
    return difference_below(node)


def _unshaped(edge: Edge) -> Node:
    while edge.node.name() in RESHAPES:
        edge = operand(edge.node, 0)
    return edge.node


class _Weights:
    """The weight of each element of the nodes that the loss is a linear function of."""

    def __init__(self, roots: Sequence[Edge], nodes: list[Node], ends: dict[Node, Node]) -> None:
        self.linear: dict[Node, list[Factors]] = defaultdict(list)
        self.under_root: set[Node] = set()
        # The gradient that `backward` is given for a root with several elements is not known here.
        self._unknown = {root.node for root in roots if math.prod(root.shape) != 1}
        for root in roots:
            self.linear[root.node].append((1.0,))
        for node in reversed(leading_to(nodes, lambda edge: edge.node in ends)):
            if node in ends:
                continue
            below = [_weights_below(node, factors) for factors in self.of(node) or ()]
            operands = {edge.node for edge in inputs_of(node)}
            if node in self._unknown or not all(below):
                self._unknown |= operands
            if node in self.under_root or node.name() == "SqrtBackward0":
                self.under_root |= operands
            for edge, factors in (pair for pairs in below for pair in pairs):
                self.linear[edge.node].append(factors)

    def of(self, node: Node) -> list[Factors] | None:
        """A sum of products. None if the node also reaches the loss in some other way."""
        return None if node in self._unknown else self.linear[node]


def _dense(factors: Factors, edge: Edge) -> Tensor:
    device = edge.node._input_metadata[edge.slot].device
    like = wide(torch.empty((), dtype=edge.dtype, device=device))
    return product(factors, edge.shape, like.expand(edge.shape))


def _weights_below(node: Node, factors: Factors) -> list[tuple[Edge, Factors]]:
    """The weights of the operands of a linear operation. Empty for any other."""
    name, own = node.name(), Edge(node, 0)
    kind = name.partition("Backward")[0]
    operands = {i: Edge(*pair) for i, pair in enumerate(node.next_functions) if pair[0] is not None}
    if isinstance(node, torch.autograd.function.BackwardCFunction) or unpack_hooks(node):
        return []
    if kind in ("Sum", "Mean"):
        shape = operands[0].shape
        axes = {signed(a) % max(len(shape), 1) for a in getattr(node, "_saved_dim", None) or ()}
        kept = [1 if axis in axes or not axes else size for axis, size in enumerate(shape)]
        share = math.prod(kept) / max(math.prod(shape), 1) if kind == "Mean" else 1.0
        weights = _dense(factors, own)
        return [(operands[0], (weights.reshape(kept if own.shape else ()), share))]
    if kind == "Sqrt" and own.is_scalar:
        return [(operands[0], factors * 2)] if _dense(factors, own) > 0 else []
    if kind == "ToCopy" or (name in RESHAPES and not any(getattr(f, "ndim", 0) for f in factors)):
        return [(operands[0], factors)]
    if name in RESHAPES or kind in (*_SELECTIONS, "Permute", "Stack", "Cat"):
        moved = node(_dense(factors, own))
        moved = moved if isinstance(moved, tuple) else (moved,)
        return [(edge, (moved[i],)) for i, edge in operands.items()]
    found = []
    for position, edge in operands.items():
        if (factor := _factor(node, kind, position, len(operands))) is None:
            return []
        below = (*factors, factor)
        if edge.shape != own.shape and kind != "Dot":
            below = (_dense(below, own).sum_to_size(edge.shape),)
        found.append((edge, below))
    return found


def _factor(node: Node, kind: str, position: int, operands: int) -> Tensor | float | None:
    """By which an elementwise operation multiplies an operand, if that is a constant."""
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
            return 1 / wide(divisor)
        return 1 / divisor if divisor else None
    if kind in ("Where", "MaskedFill"):
        mask = saved(node, "condition" if kind == "Where" else "mask")
        return mask if mask is None or (kind == "Where") != bool(position) else ~mask
    return None


def _constant(node: Node, name: str) -> Tensor | float | None:
    is_number = not hasattr(type(node), f"_raw_saved_{name}")
    return float(getattr(node, f"_saved_{name}")) if is_number else saved(node, name)


def _class_criterion(group: list[Node], weights: _Weights) -> Criterion | None:
    """Cross-entropy is a log-softmax, from which hard labels pick, and which soft ones weigh."""
    softmax = group[0] if group[0].name() == _LOG_SOFTMAX else None
    pickers = group[1:] if softmax else group
    dense = weights.linear[softmax] if softmax else []
    if softmax and (dense or (pickers and pickers[0].name() not in LOSS_FUNCTIONS)):
        scores, axis = saved(softmax, "result"), signed(softmax._saved_dim)
    else:
        scores, axis = saved(pickers[0], "self") if pickers else None, 1
    if scores is None or not scores.numel() or not scores.ndim:
        return None
    picks, is_known = [], all(map(weights.of, pickers))
    for node in pickers:
        if (pick := _picks(node, weights.of(node) if is_known else None)) is None:
            return None
        picks.append(pick)
        if node.name() not in LOSS_FUNCTIONS:
            # Log-probabilities that are picked and weighed by hand are mostly a policy gradient.
            is_known &= len(pick.weights[pick.weights != 0].unique()) == 1
    return ClassCriterion(scores, axis % scores.ndim, picks, dense if is_known else [], is_known)


def _picks(node: Node, weights: list[Factors] | None) -> Picks | None:
    shape, is_nll = operand(node, 0).shape, node.name() in LOSS_FUNCTIONS
    own = Edge(node, 0)
    total = sum(_dense(f, own) for f in weights or [(1.0 if is_nll else -1.0,)])
    assert isinstance(total, Tensor)
    if is_nll:
        if (labels := saved(node, "target")) is None:
            return None
        counts = labels != signed(node._saved_ignore_index)
        axis, labels = min(1, len(shape) - 1), labels.long() * counts
        sizes = counts.to(total)
        if weights and (by_class := saved(node, "weight")) is not None:
            sizes = sizes * by_class[labels]
        total = total * sizes / (sizes.sum() if node._saved_reduction == _MEAN else 1)
        total, index = total.where(counts, 0), labels.reshape(*shape[:axis], 1, *shape[axis + 1 :])
    elif node.name() == "GatherBackward0":
        axis, index, total = signed(node._saved_dim), node._saved_index, -total
    else:
        index, total = None, -total
    places: Any = 0
    for dim, size in enumerate(shape):
        along = torch.arange(size, device=total.device).view(-1, *[1] * (len(shape) - dim - 1))
        along = along.expand(shape)
        picked = along[node._saved_indices] if index is None else along.gather(axis, index)
        places = places * size + picked
    return Picks(places.flatten(), total.flatten())


def _element_criterion(
    node: Node, weights: list[Factors] | None, value_at: Callable[[Edge], Tensor | None]
) -> Criterion | None:
    difference = difference_below(node)
    own = LOSS_FUNCTIONS.get(node.name(), _L1 if node.name() == "AbsBackward0" else _MSE)
    edge, *others = inputs_of(difference or node)
    is_second = (difference or node).next_functions[0][0] is None
    if others or isinstance(leaf_of(_unshaped(edge)), torch.nn.Parameter):
        return None
    if difference is None:
        prediction, target = saved(node, "self"), saved(node, "target")
        if is_second:
            prediction, target = (None, None) if own.kind == "binary" else (target, prediction)
    else:
        prediction, gap, target = value_at(edge), saved(node, "self"), None
        if prediction is not None and gap is not None and prediction.shape == gap.shape:
            target = wide(prediction).add(gap, alpha=1 if is_second else -1)
    if prediction is None or target is None or not target.numel() or target.is_complex():
        return None
    options = {name: getattr(node, f"_saved_{name}") for name in own.options}
    inner: Factors = () if (weight := options.pop("weight", None)) is None else (weight,)
    if difference is None and node._saved_reduction == _MEAN:
        inner += (1 / target.numel(),)
    weights = [factors + inner for factors in weights] if weights else None
    return ElementCriterion(own.kind, own.function, prediction, target, options, weights)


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
        except Exception:
            return None  # the module cannot take a single row
        for candidate in (parts * self._weights / len(parts), parts * self._weights):
            if torch.isclose(candidate.sum(), self._recorded, rtol=1e-4, atol=0):
                return candidate
        return None


def is_function_of(edge: Edge, prediction: Tensor) -> bool:
    """Whether the prediction is the only way from this edge to anything trainable."""
    end = edge_of(prediction)
    return all(inputs_of(node) for node in walk([edge], end.__eq__))
