"""A recognised loss function on one batch, and what a constant prediction would score on it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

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
        target: For classes, the labels that count. Empty if they are too soft to name a class.
        is_known: Whether the weights are. If not, only the attributes above mean anything.
        epsilon: The precision in which the user computed it.
        is_root: Whether the user takes the square root.
        rows: How many have any weight. For classes, each token or pixel is a row.
    """

    kind: str
    shape: torch.Size
    target: Tensor
    is_known: bool
    epsilon: float
    classes = 2
    is_root = False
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
        picks = [Picks(p.places[p.weights != 0], p.weights[p.weights != 0]) for p in picks]
        labels = [pick.places // inner % self.classes for pick in picks]
        losses = [-wide(scores.take(pick.places)) for pick in picks]
        if any(map(_is_unusable, (pick.weights for pick in picks), losses, labels)):
            self.is_known = False
        self.masses = torch.zeros(self.classes, dtype=torch.float64)
        self._value = self._floor = 0.0
        if dense or len(picks) > 1 or len(labels[0]) * self.classes > scores.numel():
            labels.append(self._add_dense(scores, axis, picks, dense))
        else:
            weights, self.rows = picks[0].weights, len(labels[0])
            self.masses.index_add_(0, labels[0].cpu(), weights.cpu().double())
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
