"""The single elements of the per-sample gradients, for histograms."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cockpit.engines.answers import Answers, Statistic
from cockpit.engines.blocks import Piece
from cockpit.engines.notes import Answer, Note
from cockpit.vectors import floats, wide

# Up to this many values, a histogram is exact.
EXACT_VALUES = 2**22


class Draw(NamedTuple):
    """Elements of gₙ, the values of their parameters, and how many elements each stands for."""

    gradients: Tensor
    weights: Tensor | None
    multiplicity: Tensor | float | None  # None if nothing was left out


class _Drawer:
    """Takes all elements, or a share of them that is the same for each parameter and sample."""

    def __init__(self, answers: Answers, limit: int | None, per_tensor: bool) -> None:
        self._weights, self._factor = answers.step.weights, answers.samples.factor
        self._phases = random.Random(answers.seed("elements"))
        sizes = [w.numel() if per_tensor else self._weights.size for w in self._weights]
        totals = [size * answers.samples.count for size in sizes]
        self.shares = [
            1.0 if limit is None or total <= max(EXACT_VALUES, limit) else limit / total
            for total in totals
        ]
        self.note = Note.of(estimate=min(self.shares) < 1)

    def draws(self, position: int, piece: Piece, with_weights: bool) -> Iterator[Draw]:
        weights = wide(self._weights[position]).reshape(-1) if with_weights else None
        if self.shares[position] == 1:
            for _, dense in piece.dense_pieces():
                repeated = None if weights is None else weights.repeat(dense.count)
                yield Draw(dense.values.flatten() * self._factor, repeated, None)
            return
        total = piece.count * piece.size
        count = math.ceil(self.shares[position] * total)
        values, columns = piece.draw(count, self._phases.random())
        own = None if weights is None else weights[columns()]
        yield Draw(values * self._factor, own, total / len(values))


@dataclass(frozen=True)
class Elements(Statistic):
    """A list of `Draw`s: every element if there are few, else about `limit` random ones.

    They stay on their rank, so whatever is made of them must be merged.
    """

    limit: int = EXACT_VALUES
    with_weights: bool = False

    @property
    def account(self) -> Hashable:  # type: ignore[override]
        return Elements, self.with_weights

    def start(self, answers: Answers) -> tuple[_Drawer, list[Draw]]:
        return _Drawer(answers, self.limit, per_tensor=False), []

    def add(self, state: Any, position: int, rows: slice, piece: Piece) -> None:
        drawer, draws = state
        draws.extend(drawer.draws(position, piece, self.with_weights))

    def finish(self, state: Any, answers: Answers) -> Answer:
        drawer, draws = state
        by_device = defaultdict(list)
        for draw in draws:
            by_device[draw.gradients.device].append(draw)
        return Answer([_joined(some) for some in by_device.values()], drawer.note)


def _joined(draws: list[Draw]) -> Draw:
    """Counting many small draws one by one would take longer than the values do."""
    gradients = torch.cat([draw.gradients for draw in draws])
    weights = [draw.weights for draw in draws if draw.weights is not None]
    multiplicity = None
    if draws[0].multiplicity is not None:
        each = [float(draw.multiplicity or 1) for draw in draws]
        lengths = [len(draw.gradients) for draw in draws]
        multiplicity = torch.from_numpy(np.repeat(each, lengths))
    return Draw(gradients, torch.cat(weights) if weights else None, multiplicity)


@dataclass(frozen=True)
class Peaks(Statistic):
    """Per tracked tensor, the largest magnitude of an element of any gₙ."""

    needs_rows = True

    def start(self, answers: Answers) -> list[Tensor]:
        return [wide(weight.new_zeros(())) for weight in answers.step.weights]

    def add(self, state: list[Tensor], position: int, rows: slice, piece: Piece) -> None:
        state[position] = torch.maximum(state[position], piece.peak())

    def finish(self, state: list[Tensor], answers: Answers) -> Answer:
        answers.ranks.total("peaks", state, largest=True)
        return Answer([peak * answers.samples.factor for peak in floats(state)])


@dataclass(frozen=True)
class Counts(Statistic):
    """Per tracked tensor, the sum of `count(position, draw)`.

    Unlike `Elements` it keeps no values, so the bins must be known ahead.
    """

    count: Callable[[int, Draw], Tensor]
    limit: int | None
    with_weights: bool

    def start(self, answers: Answers) -> tuple[_Drawer, dict[int, Any]]:
        return _Drawer(answers, self.limit, per_tensor=True), defaultdict(int)

    def add(self, state: Any, position: int, rows: slice, piece: Piece) -> None:
        drawer, counts = state
        for draw in drawer.draws(position, piece, self.with_weights):
            counts[position] += self.count(position, draw)

    def finish(self, state: Any, answers: Answers) -> Answer:
        drawer, counts = state
        ordered = dict(sorted(counts.items()))
        answers.ranks.total("counts", ordered.values())
        return Answer(ordered, drawer.note)
