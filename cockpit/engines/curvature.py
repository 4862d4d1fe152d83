"""The Hessian of the step's loss: its products, its diagonal and its trace, and who gives them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal

from cockpit.capture.graph import edge_of, has_second_derivative, walk
from cockpit.capture.precision import HALF_PRECISION
from cockpit.capture.replay import Replay, replay
from cockpit.capture.step import CapturedStep, CaptureNeeds
from cockpit.engines.answers import Answers, Need
from cockpit.engines.notes import Answer, Note
from cockpit.engines.planner import EngineChoice
from cockpit.errors import Skip, reason_of
from cockpit.meter import FIXED
from cockpit.vectors import Vector, floats, wide

Operator = Callable[[Vector], Vector]
# The basis holds about this many values at most; then the iteration restarts.
_BASIS_VALUES = 2**27
_FEWEST_PRODUCTS, _MOST_PRODUCTS = 6, 300


class Ritz(NamedTuple):
    """The eigenvalues of the tridiagonal matrix so far, ascending, with its eigenvectors."""

    values: np.ndarray
    vectors: np.ndarray
    remainder: float  # the norm of what the next basis vector is made from


class Eigenpair(NamedTuple):
    value: float
    residual: float  # an eigenvalue lies within this distance
    vector: Vector


def lanczos(operator: Operator, basis: list[Vector], keep: int) -> Iterator[Ritz]:
    """One product per item, from the unit vector in `basis`, which keeps the last `keep` ones."""
    diagonal: list[float] = []
    beside: list[float] = []
    while True:
        following = operator(basis[-1])
        diagonal.append(following.dot(basis[-1]))
        for earlier in reversed(basis):
            overlap = following.dot(earlier)
            for part, along in zip(following, earlier, strict=True):
                part.sub_(along, alpha=overlap)
        remainder = Vector(following).norm
        if not math.isfinite(remainder):
            raise Skip("a Hessian product is not finite")
        values, vectors = eigh_tridiagonal(np.array(diagonal), np.array(beside))
        rounding = 50 * torch.finfo(following[0].dtype).eps * np.abs(values).max()
        exhausted = remainder <= rounding or len(diagonal) == following.size
        yield Ritz(values, vectors, remainder)
        if exhausted:
            return
        beside.append(remainder)
        basis.append(following.scaled(1 / remainder))
        del basis[:-keep]


def basis_limit(like: Vector) -> int:
    return max(6, min(60, _BASIS_VALUES // like.size))


def top_eigenpair(operator: Operator, start: Vector, tolerance: float) -> Eigenpair:
    """The algebraically largest eigenvalue, until its residual is within the tolerance."""
    limit, products = basis_limit(start), 0
    while True:
        basis = [start.scaled(1 / start.norm)]
        for ritz in lanczos(operator, basis, limit):
            products += 1
            value = float(ritz.values[-1])
            residual = abs(ritz.remainder * float(ritz.vectors[-1, -1]))
            # A few products first: the start may be close to an eigenvector that is not the top.
            converged = residual <= tolerance * abs(value) and products >= _FEWEST_PRODUCTS
            if converged or len(basis) == limit:
                break
        else:
            converged = True
        start = start.zeros()
        for coefficient, vector in zip(ritz.vectors[:, -1], basis, strict=True):
            for part, along in zip(start, vector, strict=True):
                part.add_(along, alpha=float(coefficient))
        if converged or products >= _MOST_PRODUCTS:
            return Eigenpair(value, residual, start)


# Micro-batches beyond this many activations are replayed for each product, one at a time.
_KEPT_VALUES = 2**26
_NO_SECOND_DERIVATIVE = ("not implemented", "once_differentiable", "double backward")


class Hessian:
    """Products with it, for any twice-differentiable model."""

    def __init__(self, step: CapturedStep) -> None:
        self._step = step
        self._batches = [batch for batch in step.batches if batch.sketches]
        self._kept: list[Replay] = []
        self.resampled = False
        self.rounded = False  # the model computes in half precision
        # The first micro-batch shows whether products can be had, and how well.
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
        if (ranks := self._step.ranks).link is not None:
            marks = ranks.gather("direction", lambda: (direction.total(), direction.norm))
            if any(math.dist(mark, marks[0]) > 1e-4 * marks[0][1] for mark in marks):
                raise Skip("the ranks multiply the Hessian with different vectors")

    def _replays(self) -> Iterator[Replay]:
        yield from self._kept
        for batch in self._batches[len(self._kept) :]:
            again = replay(self._step, batch, second_order=True)
            nodes = walk([edge_of(again.loss)])
            if cut := next(filterfalse(has_second_derivative, nodes), None):
                raise _no_second_derivative(f"{cut.name()} cuts the graph of its gradient")
            self.resampled |= again.resampled
            self.rounded |= again.tolerance >= HALF_PRECISION
            size = sum(math.prod(entry.shape) for node in nodes for entry in node._input_metadata)
            small = len(self._batches) * size <= _KEPT_VALUES
            is_next = batch is self._batches[len(self._kept)]
            if is_next and (small or len(self._batches) == 1):
                self._kept.append(again)
            yield again


def _no_second_derivative(detail: str) -> Skip:
    return Skip(
        f"PyTorch has no second derivative for a part of this model or loss ({detail}); "
        "track quantities='economy', or replace that operation"
    )


CURVATURE = CaptureNeeds(replay=True, curvature=True)
# Where BackPACK cannot help, a model this small gets its diagonal from one product per element.
_BY_PRODUCTS = {"auto": 32, "diag_h": 4096}


class HessianProducts(Need):
    """A function from a `Vector` v to H v. It replays the step, so it is for this step only."""

    wants = CURVATURE

    def answer(self, answers: Answers) -> Answer:
        hessian = Hessian(answers.step)
        return Answer(hessian, Note.of(resampled=hessian.resampled, estimate=hessian.rounded))


class HessianDiagonal(Need):
    """The diagonal that `curvature=` selects, as a `Vector`."""

    wants = CURVATURE

    def answer(self, answers: Answers) -> Answer:
        choice, engine = answers.engines.curvature, answers.engines.engine
        if choice == "hutchinson":
            raise Skip("Hutchinson probes give no true diagonal; choose another `curvature=`")
        kind = "diag_h" if choice == "auto" else choice
        try:
            # If BackPACK fails on one rank, all take the other route.
            found = answers.ranks.section("diagonal", partial(_from_backpack, answers, kind))
            answers.ranks.average("diagonal", found.value)
            return found
        except Skip as refusal:
            if engine == "backpack" or answers.step.weights.size > _BY_PRODUCTS.get(choice, 0):
                advice = "with `engine` and `curvature` at 'auto', the trace and TICTrace need none"
                raise Skip(f"{refusal}; {advice}") from refusal
            why = f"one Hessian product per element, since {refusal}"
        answers.engines.services["diagonal"] = EngineChoice("autograd", why)
        return _by_products(answers)


def _from_backpack(answers: Answers, kind: str) -> Answer:
    with answers.engines.meter(FIXED):  # BackPACK loads torchvision, which takes a second
        from cockpit.engines.backpack.diagonal import diagonal
        from cockpit.engines.backpack.twin import Unsupported, UnsupportedBatch

    step, total, note = answers.step, answers.step.weights.zeros(), Note()
    try:
        for index, (batch, size) in enumerate(answers.samples.sizes.items()):
            plan = answers.samples.plans[batch]
            if not size or plan.no_diagonal:
                raise Unsupported(plan.no_diagonal or "it knows no loss without samples")
            try:
                seed = answers.seed(f"ggn {index}") + answers.ranks.rank
                found = diagonal(step, batch, size, kind, seed)
            except Unsupported as refusal:
                # Ignored labels come and go; the rest would cost a replay at every step to learn.
                plan.no_diagonal = None if isinstance(refusal, UnsupportedBatch) else str(refusal)
                raise
            for position, part in found.values.items():
                total[position].add_(part)
            note |= Note.of(ggn=not found.is_hessian, resampled=found.resampled)
    except Exception as error:
        why = str(error) if isinstance(error, Unsupported) else reason_of(error)
        raise Skip(f"BackPACK gives no diagonal here: {why}") from error
    answers.engines.services["diagonal"] = EngineChoice("backpack", found.extension)
    return Answer(total, note | Note.of(estimate=kind == "diag_ggn_mc"))


def _by_products(answers: Answers) -> Answer:
    hessian, note = answers[HessianProducts()]
    zeros = answers.step.weights.zeros()
    unit, found = (Vector(part.contiguous().clone() for part in zeros) for _ in range(2))
    for position, part in enumerate(unit):
        for element in range(part.numel()):
            part.view(-1)[element] = 1
            found[position].view(-1)[element] = hessian(unit)[position].reshape(-1)[element]
            part.view(-1)[element] = 0
    return Answer(found, note)


@dataclass(frozen=True)
class HessianTrace(Need):
    """tr H per tracked tensor: from the diagonal if there is one, else from Hutchinson probes."""

    wants = CURVATURE
    account = HessianDiagonal().account
    probes: int | None = None

    def answer(self, answers: Answers) -> Answer:
        engines = answers.engines
        why = "curvature='hutchinson'"
        if engines.curvature != "hutchinson":
            try:
                diagonal, note = answers[HessianDiagonal()]
            except Skip as refusal:
                if engines.curvature != "auto" or engines.engine == "backpack":
                    raise
                why = str(refusal).partition(";")[0]
            else:
                engines.services["trace"] = engines.services["diagonal"]
                return Answer(floats(part.sum() for part in diagonal), note)
        # A small model can afford the probes that make the standard error itself reliable.
        probes = self.probes or max(3, min(32, 2**21 // answers.step.weights.size))
        found = _hutchinson(answers, probes)
        engines.services["trace"] = EngineChoice("autograd", f"{probes} Hutchinson probes: {why}")
        return found


def _hutchinson(answers: Answers, probes: int) -> Answer:
    """The mean of vᵀHv over random signs v (Hutchinson, 1989)."""
    hessian, note = answers[HessianProducts()]
    generator = answers.generator("hutchinson")
    # Element j of v ⊙ Hv is Hⱼⱼ plus noise, and their sum has twice the sum of their variances.
    # Unlike the spread of a few such sums, that is known well after three probes.
    sums, squares = answers.step.weights.zeros(), 0.0
    for _ in range(probes):
        signs = random_signs(answers.step.weights, generator)
        product = hessian(signs)
        squares += product.squared_norm
        for total, sign, part in zip(sums, signs, product, strict=True):
            total.addcmul_(sign, part)
    if not math.isfinite(squares):
        raise Skip("a Hessian product is not finite")
    variance = 2 * max(squares - sums.squared_norm / probes, 0) / (probes - 1)
    means = [total / probes for total in floats(part.sum() for part in sums)]
    return Answer(means, note | Note.of(math.sqrt(variance / probes), estimate=True))


def random_signs(like: Vector, generator: torch.Generator) -> Vector:
    bits = (torch.randint(2, p.shape, generator=generator, dtype=torch.int8) for p in like)
    return Vector(wide((2 * b - 1).to(p)) for b, p in zip(bits, like, strict=True))
