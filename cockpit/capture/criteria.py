"""Read from a graph which loss functions score the model, and what a constant would score."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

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
from cockpit.transfers import Reading, sent
from cockpit.vectors import wide

# Weights as a product that is not multiplied out, since it can be as large as the logits.
Factors = tuple[Tensor | float, ...]

_CHUNK = 2**17
_BISECTIONS, _MOST_SORTED = 32, 2**12


def product(factors: Factors, shape: Sequence[int], like: Tensor, rows: Any = ...) -> Tensor:
    """The weights of some rows of a tensor of this shape. `like` is like those rows."""
    tensors = [f for f in factors if isinstance(f, Tensor)]
    found = like.new_full((), math.prod(f for f in factors if not isinstance(f, Tensor)))
    for factor in sorted(tensors, key=torch.numel):
        found = found * (factor.expand(shape)[rows] if factor.ndim else factor).to(like)
    return found.expand_as(like)


class Criterion:
    """One loss function, with the weight that the user's loss gives each of its elements.

    Attributes:
        kind: "classes", "binary", or the distance: "mse", "l1", "smooth_l1" or "huber".
        shape: That of the prediction.
        target: For classes, the labels that count, on the CPU. Empty if too soft to name a class.
        is_known: Whether the weights are. If not, only the attributes above mean anything.
        epsilon: The precision in which the user computed it.
        is_root: Whether the user takes the square root.
        rows: How many have any weight. For classes, each token or pixel is a row.
        ignore_index: The label that the loss leaves out, if that could be a class.
    """

    kind: str
    shape: torch.Size
    target: Tensor
    is_known: bool
    epsilon: float
    classes = 2
    is_root = False
    ignore_index: int | None = None
    rows: int
    _value: float
    _floor: float
    _weight: float

    @property
    def value(self) -> float:
        return self._outer(self._value)

    @property
    def floor(self) -> float:
        """The value for a perfect prediction: above zero for soft or smoothed labels."""
        return self._outer(max(self._floor, 0.0))

    @property
    def weight(self) -> float:
        """The value if each element had a loss of 1. So `value / weight` is a weighted mean."""
        return self._outer(self._weight)

    def score(self, constant: Tensor) -> float:
        """The value for a constant prediction. For classes and binary labels, of probabilities."""
        return self._outer(self._score(constant))

    def _outer(self, total: float) -> float:
        return math.sqrt(total) if self.is_root and total > 0 else total

    def _score(self, constant: Tensor) -> float:
        raise NotImplementedError


class Picks(NamedTuple):
    """Hard labels: places in the flattened log-probabilities, and the weight of each."""

    places: Tensor
    weights: Tensor


class ClassCriterion(Criterion):
    """−Σ W ⊙ log p, where W is the sum of the `picks` and of the `dense` weights.

    Attributes:
        masses: The sum of W for each class, in float64 on the CPU.
    """

    kind = "classes"

    def __init__(
        self, scores: Tensor, axis: int, picks: list[Picks], dense: list[Factors], is_known: bool
    ) -> None:
        self.shape, self.is_known, self.classes = scores.shape, is_known, scores.shape[axis]
        self.epsilon = torch.finfo(scores.dtype).eps
        inner = math.prod(scores.shape[axis + 1 :])
        # On the host, since what follows depends on their values at every turn.
        readings = [Reading([*pick, -wide(scores.take(pick.places))]) for pick in picks]
        counted = [[t[r.values[1] != 0] for t in r.values] for r in readings]
        picks, losses = [Picks(*some[:2]) for some in counted], [some[2] for some in counted]
        labels = [pick.places // inner % self.classes for pick in picks]
        if any(map(_is_unusable, (pick.weights for pick in picks), losses, labels)):
            self.is_known = False
        self.masses = torch.zeros(self.classes, dtype=torch.float64, device="cpu")
        self._value = self._floor = 0.0
        if dense or len(picks) > 1 or len(labels[0]) * self.classes > scores.numel():
            picks = [Picks(*(sent(t, scores.device) for t in pick)) for pick in picks]
            labels.append(self._add_dense(scores, axis, picks, dense).cpu())
        else:
            weights, self.rows = picks[0].weights, len(labels[0])
            self.masses.index_add_(0, labels[0], weights.double())
            self._value = float((weights * losses[0]).sum())
        self.target, self._weight = labels[0], float(self.masses.sum())
        self.is_known &= 0 < self._weight < math.inf

    def _add_dense(
        self, scores: Tensor, axis: int, picks: list[Picks], dense: list[Factors]
    ) -> Tensor:
        """Forms W a few rows at a time. Returns the labels, if each row has a clear one."""
        size, count = math.prod(scores.shape[axis:]), math.prod(scores.shape[:axis])
        starts, labels, is_clear, self.rows = torch.arange(count, device=scores.device), [], True, 0
        for part in starts.split(max(1, _CHUNK // size)):
            rows = torch.unravel_index(part, scores.shape[:axis]) if axis else None
            logs, first = wide(scores[rows]), int(part[0]) * size
            table = logs.new_zeros(logs.shape)
            for factors in dense:
                table -= product(factors, scores.shape, logs, rows)
            for places, weights in picks:
                here = (places >= first) & (places < first + table.numel())
                table.view(-1).index_add_(0, places[here] - first, weights[here].to(table))
            totals, (largest, label) = table.sum(1), table.max(1)
            self.is_known &= bool(table.min() >= 0)
            self.masses += table.transpose(0, 1).flatten(1).sum(1).cpu()
            self._value -= float((table * logs).where(table != 0, 0).sum())
            shares = table / totals.where(totals != 0, 1).unsqueeze(1)
            self._floor -= float(table.xlogy(shares).sum())
            self.rows += int(totals.count_nonzero())
            is_clear &= bool((largest >= totals / 2).all())
            labels.append(label[totals != 0])
        return torch.cat(labels)[: None if is_clear else 0]

    def _score(self, constant: Tensor) -> float:
        return -float(self.masses.xlogy(constant).sum())


class ElementCriterion(Criterion):
    """Σ weights ⊙ function(prediction, target), for a distance or a binary cross-entropy."""

    def __init__(
        self,
        kind: str,
        function: Callable[..., Tensor],
        prediction: Tensor,
        target: Tensor,
        options: dict[str, Any],
        weights: list[Factors] | None,
    ) -> None:
        self.kind, self._function, self._options = kind, function, options
        self.prediction, self.target = torch.atleast_1d(prediction, target)
        self.shape, self._weights = self.target.shape, weights or [(1.0,)]
        self.is_known, self.rows = weights is not None, 0
        self.epsilon = torch.finfo(prediction.dtype).eps
        self._value = self._weight = 0.0
        varies = any(isinstance(f, Tensor) and f.numel() > 1 for fs in self._weights for f in fs)
        for rows, y, w, own in self._chunks():
            losses = function(self.prediction[rows].to(y), y, reduction="none", **own)
            self._value += float((w * losses).where(w != 0, 0).sum())
            self._weight += float(w.sum())
            self.rows += int(w.reshape(len(w), -1).any(1).sum())
            if varies and rows.start == 0:
                self.is_known &= not _is_unusable(w, losses, (y > 0.5) & (kind == "binary"))
        self.is_known &= 0 < self._weight < math.inf

    def _chunks(self) -> Iterator[tuple[slice, Tensor, Tensor, dict[str, Any]]]:
        """Some rows, their targets and weights, and the function's options for them."""
        step = max(1, _CHUNK // self.shape[1:].numel())
        for start in range(0, self.shape[0], step):
            target = wide(self.target[rows := slice(start, start + step)])
            first, *others = (product(f, self.shape, target, rows) for f in self._weights)
            weights = sum(others, first)
            options = {
                name: product((v,), self.shape, target, rows) if isinstance(v, Tensor) else v
                for name, v in self._options.items()
            }
            yield rows, target.where(weights != 0, 0), weights, options

    @cached_property
    def _floor(self) -> float:  # type: ignore[override]
        if self.kind != "binary":
            return 0.0
        total = 0.0
        for ones, both in self.tallies():
            shares = (ones / both).nan_to_num(0)
            total -= float((ones.xlogy(shares) + (both - ones).xlogy(1 - shares)).sum())
        return total

    @property
    def corner(self) -> float | None:
        """The distance beyond which the loss grows linearly, if it does."""
        return 0.0 if self.kind == "l1" else self._options.get("beta", self._options.get("delta"))

    def tallies(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Weighted targets and their weights, a few rows at a time. `pos_weight` is in both."""
        for _, target, weights, options in self._chunks():
            if (boost := options.get("pos_weight")) is None:
                yield weights * target, weights
            else:
                yield (ones := weights * boost * target), ones + weights * (1 - target)

    def slope(self, constant: Tensor) -> Tensor:
        """Of a loss with a `corner`, with respect to the constant, up to a positive factor."""
        (target, weights), corner = self._first_rows, self.corner
        gap = constant - target
        slopes = weights * (gap.clamp(-corner, corner) if corner else gap.sign())
        return slopes.sum_to_size(constant.shape)

    @cached_property
    def _first_rows(self) -> tuple[Tensor, Tensor]:
        """They have to do for the many passes of a bisection."""
        return next(self._chunks())[1:3]

    def _score(self, constant: Tensor) -> float:
        if self._function is F.binary_cross_entropy_with_logits:
            constant = constant.logit().clamp(-100, 100)
        total = 0.0
        for _, target, weights, options in self._chunks():
            guess = constant.to(target).expand_as(target)
            losses = self._function(guess, target, reduction="none", **options)
            total += float((weights * losses).sum())
        return total


def best_constant(criteria: Sequence[Any], shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The prediction with the least loss on criteria of one kind, and the weight behind it.

    It is the weighted mean of the targets, or their median where the loss has a corner. `shape`
    broadcasts to the targets. Classes get a probability each, whatever the shape.
    """
    if criteria[0].kind == "classes":
        masses = torch.stack([criterion.masses for criterion in criteria]).sum(0)
        return masses / masses.sum(), masses.sum()
    total: Any = 0
    mass: Any = 0
    for targets, weights in (tally for criterion in criteria for tally in criterion.tallies()):
        total, mass = total + targets.sum_to_size(shape), mass + weights.sum_to_size(shape)
    constant = (total / mass).where(mass > 0, 0)
    if criteria[0].corner is not None:
        reach = max(float(c.target.nan_to_num(0).abs().max()) for c in criteria)
        for halvings in range(_BISECTIONS):
            slope = torch.stack([criterion.slope(constant) for criterion in criteria]).sum(0)
            constant = constant - slope.sign() * (reach / 2**halvings)
    return constant, mass


def _is_unusable(weights: Tensor, losses: Tensor, labels: Tensor) -> bool:
    """Negative weights reward a loss. Those that rise with it are detached focal factors.

    Either kind would be different for another prediction.
    """
    if not weights.numel() or weights.min() < 0:
        return True
    if weights.min() == weights.max():
        return False
    weights, losses, labels = (t.flatten()[:_MOST_SORTED] for t in (weights, losses, labels.long()))
    order = losses.argsort()
    order = order[labels[order].argsort(stable=True)]
    is_alike = (labels[order].diff() == 0) & (losses[order].diff() > 0)
    changes = weights[order].diff()[is_alike]
    return int((changes > 0).sum()) >= 7 + 20 * int((changes < 0).sum())


_LAYERS = ("Addmm", "Mm", "Linear", "Convolution", "Embedding", "MkldnnRnnLayer", "CudnnRnn")
LOG_SOFTMAX = "LogSoftmaxBackward0"


def is_layer(node: Node) -> bool:
    return node.name().partition("Backward")[0] in _LAYERS


def criteria(roots: Sequence[Edge], value_at: Callable[[Edge], Tensor | None]) -> list[Criterion]:
    """The loss functions above the model's last layer. Reading them runs none of the user's code.

    `value_at` gives the prediction in `prediction - target`, which the graph does not keep.
    """
    nodes = walk(roots)
    inside: set[Node] = set()
    for node in reversed(nodes):
        if node in inside or is_layer(node):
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
            if end.name() == LOG_SOFTMAX or LOSS_FUNCTIONS.get(group[0].name()) is NLL:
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
    if name in LOSS_FUNCTIONS or name == LOG_SOFTMAX:
        return node
    if name in ("GatherBackward0", "IndexBackward0") and not unpack_hooks(node):
        below = operand(node, 0)
        if (source := _unshaped(below)).name() != LOG_SOFTMAX:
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
    softmax = group[0] if group[0].name() == LOG_SOFTMAX else None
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
    found = ClassCriterion(scores, axis % scores.ndim, picks, dense if is_known else [], is_known)
    ignored = (signed(n._saved_ignore_index) for n in pickers if n.name() in LOSS_FUNCTIONS)
    found.ignore_index = next((index for index in ignored if 0 <= index < found.classes), None)
    return found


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
