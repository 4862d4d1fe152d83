"""What a quantity can ask for. Equal needs are answered once per step."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from operator import add
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cockpit import limits
from cockpit.capture.step import CaptureNeeds
from cockpit.engines.answers import PER_SAMPLE, Answers, Need, Statistic
from cockpit.engines.blocks import Block, Piece
from cockpit.engines.notes import Answer, Note
from cockpit.engines.samples import sample_losses
from cockpit.errors import OutOfMemory, Skip
from cockpit.meter import SAMPLES
from cockpit.ranks import Sum
from cockpit.transfers import Reading
from cockpit.vectors import Vector, distances, floats, sample, wide


class InitialWeights(Need):
    """θ at the first step seen, as a `Vector`."""

    wants = CaptureNeeds(initial_weights=True)
    finite_only = False

    def answer(self, answers: Answers) -> Answer:
        starts, from_the_start = answers.step.initial()
        pairs = list(zip(starts, answers.step.weights, strict=True))
        if any(start.shape != now.shape for start, now in pairs):
            raise OutOfMemory("only a sample of the initial weights could be kept")
        weights = answers.step.weights.like(start.to(now.device) for start, now in pairs)
        return Answer(weights, Note.of(partial=not from_the_start))


class Distances(InitialWeights):
    """‖θ − θ₀‖ per tensor, or an estimate of it where only a sample of θ₀ is kept."""

    def answer(self, answers: Answers) -> Answer:
        starts, from_the_start = answers.step.initial()
        pairs, factors = [], []
        for start, now in zip(starts, answers.step.weights, strict=True):
            part = now if start.shape == now.shape else sample(now)
            factors.append((now.numel() / part.numel()) ** 0.5 if part is not now else 1.0)
            pairs.append((part, start))
        found = [f * distance for f, distance in zip(factors, distances(pairs), strict=True)]
        is_estimate = any(factor > 1 for factor in factors)
        found = answers.step.weights.whole_norms(found)
        return Answer(found, Note.of(partial=not from_the_start, estimate=is_estimate))


class BatchSize(Need):
    """B, over all micro-batches."""

    wants = CaptureNeeds(replay=True)

    def answer(self, answers: Answers) -> Answer:
        return Answer(answers.samples.count, answers.samples.axis_note)


class SampleIds(Need):
    """What the user passed as `info["sample_ids"]`, one per sample, or None."""

    wants = CaptureNeeds(replay=True)

    def answer(self, answers: Answers) -> Answer:
        sizes = answers.samples.sizes.items()
        own = [(batch.info.sample_ids or [], size) for batch, size in sizes if size]
        batches = answers.ranks.merge("sample ids", own, add)
        complete = all(len(ids) == size for ids, size in batches)
        return Answer([one for ids, _ in batches for one in ids] if complete else None)


class SampleLosses(Need):
    """ℓₙ, shape (B,), or None where the loss code does not reveal them."""

    wants = CaptureNeeds(replay=True, sample_losses=True)

    def answer(self, answers: Answers) -> Answer:
        return Answer(sample_losses(answers.samples, answers.loss))


class MeanGradient(Need):
    """The mean of gₙ, as a `Vector`. It is the step's gradient unless gₙ is `resampled`."""

    wants = PER_SAMPLE
    account = SAMPLES

    def answer(self, answers: Answers) -> Answer:
        replayed = answers.samples.replayed_gradient()
        return Answer(replayed or answers.gradient, Note.of(resampled=replayed is not None))


def _per_sample_sums(answers: Answers) -> dict[Any, Tensor]:
    """A running sum per sample on each device that holds parameters."""
    by_device = {weight.device: weight for weight in answers.step.weights.outline}
    return {at: wide(w.new_zeros(answers.samples.own_count)) for at, w in by_device.items()}


def squares_vanish(squared_norm: float, like: Vector, batch_size: int) -> bool:
    """Whether the squares of a gradient's shares are too small for the dtype of the sums."""
    dtypes = {tensor.dtype for tensor in like}
    smallest = max(torch.finfo(torch.promote_types(d, torch.float32)).tiny for d in dtypes)
    return 0 < squared_norm < 1e3 * smallest * like.size * batch_size**2


def _require_squares_to_fit(answers: Answers, result: float) -> None:
    gradient = answers[MeanGradient()].value
    vanish = squares_vanish(gradient.squared_norm, gradient, answers.samples.count)
    if vanish or not math.isfinite(result):
        raise Skip("the squares of the gradients are outside the range of their dtype")


def _joined(sums: Reading, answers: Answers) -> Tensor:
    own = torch.stack([part.double() for part in sums.values]).sum(0)
    return answers.ranks.joined("per sample", own)


class SquaredNorms(Statistic):
    """‖gₙ‖², shape (B,), in float64 on the CPU."""

    def start(self, answers: Answers) -> dict[Any, Tensor]:
        return _per_sample_sums(answers)

    def add(self, state: dict[Any, Tensor], position: int, rows: slice, piece: Piece) -> None:
        norms = piece.squared_norms()
        state[norms.device][rows].add_(norms)

    def send(self, state: dict[Any, Tensor]) -> Reading:
        return Reading(state.values())

    def finish(self, state: Reading, answers: Answers) -> Answer:
        norms = _joined(state, answers) * answers.samples.factor**2
        _require_squares_to_fit(answers, float(norms.sum()))
        return Answer(norms)


class Direction:
    """A vector as the argument of a need, equal only to itself."""

    def __init__(self, vector: Vector) -> None:
        self.vector = vector


@dataclass(frozen=True)
class Projections(Statistic):
    """gₙ · v, shape (B,), in float64 on the CPU. Without a direction, v is the mean gradient."""

    needs_pieces = False
    direction: Direction | None = None

    def start(self, answers: Answers) -> tuple[Vector, dict[Any, Tensor], float | None]:
        if self.direction:
            return self.direction.vector.shared(), _per_sample_sums(answers), None
        step = answers.step
        is_sum = step.ranks.size == len(step.batches) == 1 and step.batches[0].observed
        scale = step.scale if is_sum else None
        return answers[MeanGradient()].value.shared(), _per_sample_sums(answers), scale

    def add(self, state: Any, position: int, rows: slice, piece: Block) -> None:
        vector, sums, scale = state
        flat = wide(vector.whole(position)).reshape(-1)[piece.columns]
        is_sum = scale is not None and piece.count == sums[flat.device].shape[0]
        found = piece.project_on_sum(flat, scale) if is_sum else piece.project(flat)
        sums[found.device][rows].add_(found)

    def send(self, state: Any) -> Reading:
        return Reading(state[1].values())

    def finish(self, state: Reading, answers: Answers) -> Answer:
        projections = _joined(state, answers) * answers.samples.factor
        if self.direction is None:
            _require_squares_to_fit(answers, float(projections.sum()))
        return Answer(projections)


class SecondMoment(Statistic):
    """m, the mean of gₙ² by element, as a `Vector`."""

    needs_rows = True
    account = "SecondMoment"

    def start(self, answers: Answers) -> Sum:
        return answers.step.new_sum("second moment")

    def add(self, state: Sum, position: int, rows: slice, piece: Piece) -> None:
        state[position].view(-1)[piece.columns].add_(piece.squares())

    def finish(self, state: Sum, answers: Answers) -> Answer:
        factor = answers.samples.factor**2 / answers.samples.count
        moment = state.total()
        torch._foreach_mul_(moment, factor)
        _require_squares_to_fit(answers, moment.total())
        return Answer(moment)


# Up to this many values, a histogram is exact.
EXACT_VALUES = 2**22


def exact_values() -> int:
    """Under a budget it is fewer, since counting millions takes as long as many steps."""
    return EXACT_VALUES if limits.current().ample == math.inf else EXACT_VALUES // 16


class Draw(NamedTuple):
    """Elements of gₙ, the values of their parameters, and how many elements each stands for.

    The gradients may have a first axis for samples that share those parameters.
    """

    gradients: Tensor
    weights: Tensor | None
    multiplicity: Tensor | float


class _Drawer:
    """Takes all elements, or a share of them that is the same for each parameter and sample."""

    def __init__(self, answers: Answers, limit: int | None, per_tensor: bool) -> None:
        self._weights, self._factor = answers.step.weights, answers.samples.factor
        self._phases = random.Random(answers.seed("elements"))
        sizes = [w.numel() if per_tensor else self._weights.size for w in self._weights.outline]
        totals = [size * answers.samples.count for size in sizes]
        self.shares = [
            1.0 if limit is None or total <= max(exact_values(), limit) else limit / total
            for total in totals
        ]
        self.note = Note.of(estimate=min(self.shares) < 1)

    def draws(self, position: int, piece: Piece, with_weights: bool) -> Iterator[Draw]:
        weights = self._weights.whole(position).reshape(-1)[piece.columns] if with_weights else None
        share = self.shares[position]
        count = math.ceil(share * piece.count * piece.size)
        found = piece.elements() if share == 1 else piece.draw(count, self._phases.random())
        for values, columns, multiplicity in found:
            own = None if weights is None else wide(weights[columns()])
            yield Draw(values * self._factor, own, multiplicity)


@dataclass(frozen=True)
class Elements(Statistic):
    """A list of `Draw`s: every element if there are few, else about `limit` random ones.

    They are on the CPU of their rank, so whatever is made of them must be merged.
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

    def send(self, state: Any) -> tuple[_Drawer, list[Reading]]:
        """They are few, and counting them on an accelerator would take waits of its own."""
        drawer, draws = state
        return drawer, [Reading(draw) for draw in merged(draws)]

    def finish(self, state: Any, answers: Answers) -> Answer:
        drawer, readings = state
        return Answer([Draw(*reading.values) for reading in readings], drawer.note)


_SMALL_DRAW = 2**16


def merged(draws: Iterable[Draw]) -> list[Draw]:
    """Counting many small draws one by one would take longer than the values do."""
    large: list[Draw] = []
    small: dict[Any, list[Draw]] = defaultdict(list)
    for draw in draws:
        kind = draw.gradients.device, draw.gradients.shape[:-1]
        (small[kind] if draw.gradients.numel() < _SMALL_DRAW else large).append(draw)
    return [*large, *map(_as_one, small.values())]


def _as_one(draws: list[Draw]) -> Draw:
    gradients = torch.cat([draw.gradients for draw in draws], -1)
    weights = [draw.weights for draw in draws if draw.weights is not None]
    multiplicity: Tensor | float = 1.0
    if any(isinstance(draw.multiplicity, Tensor) or draw.multiplicity != 1 for draw in draws):
        each = [np.broadcast_to(draw.multiplicity, draw.gradients.shape[-1]) for draw in draws]
        multiplicity = torch.from_numpy(np.concatenate(each))
    return Draw(gradients, torch.cat(weights) if weights else None, multiplicity)


class Peaks(Statistic):
    """Per tracked tensor, the largest magnitude of an element of any gₙ."""

    needs_rows = True

    def start(self, answers: Answers) -> list[Tensor]:
        return [wide(weight.new_zeros(())) for weight in answers.step.weights.outline]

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
