"""Products with the Hessian of the step's loss, for any twice-differentiable model."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from itertools import islice
from operator import or_
from typing import Any

import torch

from cockpit import limits
from cockpit.capture.graph import (
    Edge,
    Node,
    NoSecondDerivative,
    edge_of,
    inputs_of,
    require_second_derivative,
    walk,
)
from cockpit.capture.precision import HALF_PRECISION
from cockpit.capture.replay import Replay, replay
from cockpit.capture.step import CapturedStep
from cockpit.capture.streaming import added_at_once
from cockpit.errors import Skip
from cockpit.ranks import Ranks, Sum
from cockpit.vectors import Vector

# Micro-batches beyond this many activations are replayed for each product, one at a time.
_KEPT_VALUES = 2**26
# Below this, float16 starts to lose digits.
_SMALLEST_TYPICAL = 2**-14
_NO_SECOND_DERIVATIVE = ("not implemented", "once_differentiable", "double backward")
_BILINEAR = ("Mm", "Addmm", "Linear", "Bmm", "Mv", "Addmv", "Convolution", "Mul")


class Rounds:
    """The pace of an iteration over products, which all ranks must end together."""

    def __init__(self, ranks: Ranks) -> None:
        self.count, self._ranks, self._pace = 0, ranks, limits.Pace()

    def next(self) -> tuple[bool, bool]:
        """As `Pace.after_round`."""
        self.count += 1
        may_be_rough, is_late = zip(
            *self._ranks.gather("pace", self._pace.after_round), strict=True
        )
        return any(may_be_rough), any(is_late)


class CrossTerms:
    """The parts of the Hessian that come from a product of two factors with no parameter in common,
    such as a layer's weight and its input.

    They add nothing to the diagonal, and are most of a random probe's noise. In the graph of the
    gradient they are the edges from such a product's backward formula to its factors.
    """

    def __init__(self) -> None:
        self._edges: list[tuple[Node, list[bool]]] = []
        self._start = 0

    @contextmanager
    def finding(self, again: Replay) -> Iterator[None]:
        """Around the backward pass that builds that graph."""
        self._edges = []
        leaves: dict[Node, int] = {}  # as bits
        with ExitStack() as stack:
            for node in walk([edge_of(again.loss)]) if again.loss.requires_grad else ():
                below = [leaves[edge.node] for edge in inputs_of(node)]
                leaves[node] = reduce(or_, below) if below else 1 << len(leaves)
                are_apart = len(below) > 1 and sum(below) == leaves[node]
                if are_apart and node.name().partition("Backward")[0] in _BILINEAR:
                    stack.enter_context(node.register_prehook(self._before))
                    stack.enter_context(node.register_hook(partial(self._after, inputs_of(node))))
            yield

    def left_out(self) -> ExitStack:
        stack = ExitStack()
        for node, is_cut in self._edges:
            stack.enter_context(node.register_hook(partial(_without, is_cut)))
        return stack

    def _before(self, _gradients: Any) -> None:
        self._start = torch._C._autograd._get_sequence_nr()

    def _after(self, factors: list[Edge], gradients: Any, _seeds: Any) -> None:
        tops = [edge_of(g) for g in gradients if g is not None and g.requires_grad]
        for node in walk(tops, lambda edge: edge.node._sequence_nr() < self._start):
            if any(is_cut := [pair in factors for pair in node.next_functions]):
                self._edges.append((node, is_cut))


def _without(is_cut: list[bool], gradients: Any, _seeds: Any) -> tuple[Any, ...]:
    return tuple(None if cut else g for g, cut in zip(gradients, is_cut, strict=True))


class Hessian:
    """A function from v to H v."""

    def __init__(self, step: CapturedStep) -> None:
        self._step = step
        self._batches = [batch for batch in step.batches if batch.sketches]
        self._kept: list[tuple[Replay, CrossTerms]] = []
        self.resampled = False
        self.rounded = False  # the model computes in half precision, or differences stand in
        self._differenced: set[type] = set()
        self._has_float16 = False
        self._loss_scale = step.ranks.merge("loss scale", step.scale, min)
        functions = set().union(*(batch.functions for batch in self._batches))
        # The first micro-batch shows whether products can be had, and how well.
        try:
            next(self._replays(), None)
            if functions:  # An operator may refuse only when it is asked.
                ones = step.weights.like(map(torch.ones_like, step.weights.zeros()))
                product = self._product(ones, False, 1 / self._loss_scale, count=1)
                if step.is_sharded:  # The other ranks may yet ask for their parts.
                    product.total()
        except NoSecondDerivative as refusal:
            if not functions:
                raise
            self._differenced, self._kept, self.rounded = refusal.functions or functions, [], True
        if self._differenced:
            next(self._replays(), None)
        # The size of a direction's typical element in float16. An overflow lowers it.
        self._typical = min(max(2**10 / self._loss_scale, 2**-6), 4)
        self._has_float16 = step.ranks.merge("float16", self._has_float16, or_)

    def __call__(self, direction: Vector, *, diagonal_only: bool = False) -> Vector:
        """With `diagonal_only`, it is another matrix that has the same diagonal."""
        self._require_one_direction(direction)
        if type(direction) is not type(weights := self._step.weights):  # whole, among shards
            return self(weights.part_of(direction), diagonal_only=diagonal_only).gathered()
        if not (self._has_float16 and 0 < direction.norm < math.inf):
            return self._unscaled(direction, diagonal_only, 1.0)
        # The loss scale keeps the products from vanishing, and this factor the direction itself.
        while True:
            factor = 2.0 ** round(math.log2(self._typical * direction.size**0.5 / direction.norm))
            product = self._unscaled(direction, diagonal_only, factor)
            if math.isfinite(product.norm):
                return product
            if self._typical <= _SMALLEST_TYPICAL:
                raise Skip("a Hessian product overflows in float16; compute in bfloat16")
            self._typical /= 4

    def _unscaled(self, direction: Vector, diagonal_only: bool, factor: float) -> Vector:
        product = self._product(direction, diagonal_only, factor).mean()
        if (scale := factor * self._loss_scale) != 1:
            for part in product:
                part.div_(scale)
        return product

    def _product(
        self, direction: Vector, diagonal_only: bool, factor: float, count: int | None = None
    ) -> Sum:
        """Times the factor, and the loss scale that the ranks have agreed on."""
        factor *= self._loss_scale / self._step.scale
        total, along = self._step.new_sum("Hessian product"), self._step.operands(direction)
        for again, cross_terms in islice(self._replays(), count):
            curved = [i for i, gradient in again.gradient.items() if gradient.requires_grad]
            if not curved:
                continue
            outputs = [again.gradient[i] for i in curved]
            scaled = (along[i] if factor == 1 else along[i] * factor for i in curved)
            seeds = [v.to(output.dtype) for v, output in zip(scaled, outputs, strict=True)]
            try:
                with cross_terms.left_out() if diagonal_only else ExitStack() as stack:
                    if again.is_lean:
                        stack.enter_context(added_at_once(total, again, again.loss, outputs))
                    products, _ = again.differentiate(outputs, seeds, rows=False)
            except RuntimeError as error:
                if isinstance(error, Skip) or not any(
                    sign in str(error) for sign in _NO_SECOND_DERIVATIVE
                ):
                    raise
                raise NoSecondDerivative(str(error).partition("\n")[0]) from error
            while products:
                position, product = products.popitem()
                total[position].add_(product)
            again = cross_terms = outputs = None  # type: ignore[assignment]  # before the next replay
        return total

    def _require_one_direction(self, direction: Vector) -> None:
        if (ranks := self._step.ranks).link is not None:
            own = direction.total(), direction.norm
            marks = ranks.gather("direction", lambda: own)
            if any(math.dist(mark, marks[0]) > 1e-4 * marks[0][1] for mark in marks):
                raise Skip("the ranks multiply the Hessian with different vectors")

    def _replays(self) -> Iterator[tuple[Replay, CrossTerms]]:
        yield from self._kept
        for index in range(len(self._kept), len(self._batches)):
            yield self._replay(index)

    def _replay(self, index: int) -> tuple[Replay, CrossTerms]:
        terms, count = CrossTerms(), len(self._batches)
        options: dict[str, Any] = {
            "second_order": True,
            "lean": True,
            "differenced": self._differenced,
            "during_backward": terms.finding,
        }
        again = replay(self._step, self._batches[index], **options)
        require_second_derivative(nodes := walk([edge_of(again.loss)]))
        self.resampled |= again.resampled
        self.rounded |= again.tolerance >= HALF_PRECISION
        results = [entry for node in nodes for entry in node._input_metadata]
        self._has_float16 |= any(entry.dtype == torch.float16 for entry in results)
        size = sum(math.prod(entry.shape) for entry in results)
        is_small = count * size <= min(_KEPT_VALUES, limits.current().room / 32)
        if index == len(self._kept) and (is_small or count == 1):
            self._kept.append((again, terms))
        return again, terms
