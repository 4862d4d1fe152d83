"""What a quantity can ask for. Equal needs are answered once per step."""

import math
from dataclasses import dataclass
from operator import add
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.step import CaptureNeeds
from cockpit.engines.answers import PER_SAMPLE, Answers, Need, Statistic
from cockpit.engines.blocks import Block, Piece
from cockpit.engines.notes import Answer, Note
from cockpit.engines.samples import sample_losses
from cockpit.errors import Skip
from cockpit.meter import SAMPLES
from cockpit.vectors import Vector, wide


@dataclass(frozen=True)
class InitialWeights(Need):
    """θ at the first step seen, as a `Vector`."""

    wants = CaptureNeeds(initial_weights=True)
    finite_only = False

    def answer(self, answers: Answers) -> Answer:
        weights, from_the_start = answers.step.initial
        return Answer(weights, Note.of(partial=not from_the_start))


@dataclass(frozen=True)
class BatchSize(Need):
    """B, over all micro-batches."""

    wants = CaptureNeeds(replay=True)

    def answer(self, answers: Answers) -> Answer:
        return Answer(answers.samples.count, answers.samples.axis_note)


@dataclass(frozen=True)
class SampleIds(Need):
    """What the user passed as `info["sample_ids"]`, one per sample, or None."""

    wants = CaptureNeeds(replay=True)

    def answer(self, answers: Answers) -> Answer:
        sizes = answers.samples.sizes.items()
        own = [(batch.info.sample_ids or [], size) for batch, size in sizes if size]
        batches = answers.ranks.merge("sample ids", own, add)
        complete = all(len(ids) == size for ids, size in batches)
        return Answer([one for ids, _ in batches for one in ids] if complete else None)


@dataclass(frozen=True)
class SampleLosses(Need):
    """ℓₙ, shape (B,), or None where the loss code does not reveal them."""

    wants = CaptureNeeds(replay=True, sample_losses=True)

    def answer(self, answers: Answers) -> Answer:
        return Answer(sample_losses(answers.samples, answers.loss))


@dataclass(frozen=True)
class MeanGradient(Need):
    """The mean of gₙ, as a `Vector`. It is the step's gradient unless gₙ is `resampled`."""

    wants = PER_SAMPLE
    account = SAMPLES

    def answer(self, answers: Answers) -> Answer:
        replayed = answers.samples.replayed_gradient()
        return Answer(replayed or answers.gradient, Note.of(resampled=replayed is not None))


def _per_sample_sums(answers: Answers) -> dict[Any, Tensor]:
    """A running sum per sample on each device that holds parameters."""
    return {w.device: wide(w.new_zeros(answers.samples.own_count)) for w in answers.step.weights}


def squares_vanish(squared_norm: float, like: Vector, batch_size: int) -> bool:
    """Whether the squares of a gradient's shares are too small for the dtype of the sums."""
    smallest = max(torch.finfo(wide(tensor.new_zeros(())).dtype).tiny for tensor in like)
    return 0 < squared_norm < 1e3 * smallest * like.size * batch_size**2


def _require_squares_to_fit(answers: Answers, result: float) -> None:
    gradient = answers[MeanGradient()].value
    vanish = squares_vanish(gradient.squared_norm, gradient, answers.samples.count)
    if vanish or not math.isfinite(result):
        raise Skip("the squares of the gradients are outside the range of their dtype")


def _joined(sums: dict[Any, Tensor], answers: Answers) -> Tensor:
    own = torch.stack([part.cpu().double() for part in sums.values()]).sum(0)
    return answers.ranks.joined("per sample", own)


@dataclass(frozen=True)
class SquaredNorms(Statistic):
    """‖gₙ‖², shape (B,), in float64 on the CPU."""

    def start(self, answers: Answers) -> dict[Any, Tensor]:
        return _per_sample_sums(answers)

    def add(self, state: dict[Any, Tensor], position: int, rows: slice, piece: Piece) -> None:
        norms = piece.squared_norms()
        state[norms.device][rows] += norms

    def finish(self, state: dict[Any, Tensor], answers: Answers) -> Answer:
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

    def start(self, answers: Answers) -> tuple[Vector, dict[Any, Tensor]]:
        vector = self.direction.vector if self.direction else answers[MeanGradient()].value
        return vector, _per_sample_sums(answers)

    def add(self, state: Any, position: int, rows: slice, piece: Block) -> None:
        vector, sums = state
        found = piece.project(wide(vector[position]).reshape(-1))
        sums[found.device][rows] += found

    def finish(self, state: Any, answers: Answers) -> Answer:
        projections = _joined(state[1], answers) * answers.samples.factor
        if self.direction is None:
            _require_squares_to_fit(answers, float(projections.sum()))
        return Answer(projections)


@dataclass(frozen=True)
class SecondMoment(Statistic):
    """m, the mean of gₙ² by element, as a `Vector`."""

    needs_rows = True
    account = "SecondMoment"

    def start(self, answers: Answers) -> Vector:
        return Vector(wide(w.new_zeros(w.shape)) for w in answers.step.weights)

    def add(self, state: Vector, position: int, rows: slice, piece: Piece) -> None:
        state[position].view(-1).add_(piece.squares())

    def finish(self, state: Vector, answers: Answers) -> Answer:
        factor = answers.samples.factor**2 / answers.samples.count
        answers.ranks.total("second moment", state)
        moment = Vector(part.mul_(factor) for part in state)
        _require_squares_to_fit(answers, moment.total())
        return Answer(moment)
