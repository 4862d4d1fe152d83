"""Read from a graph which loss functions score the model, and how the user weighs them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.criteria import (
    ClassCriterion,
    Criterion,
    ElementCriterion,
    Factors,
    Picks,
    product,
)
from cockpit.capture.graph import (
    DDP_SINK,
    RESHAPES,
    Edge,
    Node,
    inputs_of,
    leading_to,
    leaf_of,
    operand,
    operands_of,
    saved,
    signed,
    unpack_hooks,
    walk,
)
from cockpit.capture.terms import L1, LOSS_FUNCTIONS, MEAN, MSE, NLL, SELECTIONS, constant_factor
from cockpit.vectors import wide

_LAYERS = ("Addmm", "Mm", "Linear", "Convolution", "Embedding", "MkldnnRnnLayer", "CudnnRnn")
_LOG_SOFTMAX = "LogSoftmaxBackward0"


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
            if end.name() == _LOG_SOFTMAX or LOSS_FUNCTIONS.get(group[0].name()) is NLL:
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
    if LOSS_FUNCTIONS.get(name) is NLL:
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
    operands = operands_of(node)
    if name == DDP_SINK:  # It copies what the model returned, of which one scalar is the loss.
        scalars = [(edge, factors) for edge in operands.values() if edge.is_scalar]
        return scalars if len(scalars) == 1 else []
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
    if name in RESHAPES or kind in (*SELECTIONS, "Permute", "Stack", "Cat"):
        moved = node(_dense(factors, own))
        moved = moved if isinstance(moved, tuple) else (moved,)
        return [(edge, (moved[i],)) for i, edge in operands.items()]
    found = []
    for position, edge in operands.items():
        if (factor := constant_factor(node, position, len(operands))) is None:
            return []
        below = (*factors, factor)
        if edge.shape != own.shape and kind != "Dot":
            below = (_dense(below, own).sum_to_size(edge.shape),)
        found.append((edge, below))
    return found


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
        total = total * sizes / (sizes.sum() if node._saved_reduction == MEAN else 1)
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
    own = LOSS_FUNCTIONS.get(node.name(), L1 if node.name() == "AbsBackward0" else MSE)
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
    if difference is None and node._saved_reduction == MEAN:
        inner += (1 / target.numel(),)
    weights = [factors + inner for factors in weights] if weights else None
    return ElementCriterion(own.kind, own.function, prediction, target, options, weights)
