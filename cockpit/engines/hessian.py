"""Products with the Hessian of the step's loss, for any twice-differentiable model."""

import math
from collections.abc import Iterator
from itertools import filterfalse

from cockpit.capture.graph import edge_of, has_second_derivative, walk
from cockpit.capture.precision import HALF_PRECISION
from cockpit.capture.replay import Replay, replay
from cockpit.capture.step import CapturedStep
from cockpit.errors import Skip
from cockpit.vectors import Vector

# Micro-batches beyond this many activations are replayed for each product, one at a time.
_KEPT_VALUES = 2**26
_NO_SECOND_DERIVATIVE = ("not implemented", "once_differentiable", "double backward")


def activation_count(again: Replay) -> int:
    metadata = (entry for node in walk([edge_of(again.loss)]) for entry in node._input_metadata)
    return sum(math.prod(entry.shape) for entry in metadata)


class Hessian:
    def __init__(self, step: CapturedStep) -> None:
        self._step = step
        self._batches = [batch for batch in step.batches if batch.sketches]
        self._kept: list[Replay] = []
        self.resampled = False
        self.rounded = False  # the model computes in half precision

    def prepare(self) -> None:
        """Replay the first micro-batch, which shows whether products can be had, and how well."""
        next(self._replays(), None)

    def __call__(self, direction: Vector) -> Vector:
        self._require_one_direction(direction)
        total = direction.zeros()
        for again in self._replays():
            curved = [i for i, gradient in again.gradient.items() if gradient.requires_grad]
            if not curved:
                continue
            outputs = [again.gradient[i] for i in curved]
            seeds = [direction[i].to(again.gradient[i].dtype) for i in curved]
            try:
                products, _ = again.differentiate(outputs, seeds)
            except RuntimeError as error:
                if not any(sign in str(error) for sign in _NO_SECOND_DERIVATIVE):
                    raise
                raise _no_second_derivative(str(error).partition("\n")[0]) from error
            for position, product in products.items():
                total[position].add_(product)
        self._step.ranks.average("Hessian product", total)
        return total

    def _require_one_direction(self, direction: Vector) -> None:
        if self._step.ranks.link is not None:
            marks = self._step.ranks.gather(
                "direction", lambda: (direction.total(), direction.norm)
            )
            if any(math.dist(mark, marks[0]) > 1e-4 * marks[0][1] for mark in marks):
                raise Skip("the ranks multiply the Hessian with different vectors")

    def _replays(self) -> Iterator[Replay]:
        yield from self._kept
        for batch in self._batches[len(self._kept) :]:
            again = replay(self._step, batch, second_order=True)
            if cut := next(filterfalse(has_second_derivative, walk([edge_of(again.loss)])), None):
                raise _no_second_derivative(f"{cut.name()} cuts the graph of its gradient")
            self.resampled |= again.resampled
            self.rounded |= again.tolerance >= HALF_PRECISION
            small = len(self._batches) * activation_count(again) <= _KEPT_VALUES
            is_next = batch is self._batches[len(self._kept)]
            if is_next and (small or len(self._batches) == 1):
                self._kept.append(again)
            yield again


def _no_second_derivative(detail: str) -> Skip:
    return Skip(
        f"PyTorch has no second derivative for a part of this model or loss ({detail}); "
        "track quantities='economy', or replace that operation"
    )
