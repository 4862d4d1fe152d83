"""What quantities can ask of the Hessian: products, diagonal and trace, and who gives them."""

import math
from dataclasses import dataclass
from functools import partial

import torch

from cockpit import limits
from cockpit.capture.step import CaptureNeeds
from cockpit.engines.answers import Answers, Need
from cockpit.engines.hessian import Hessian, Rounds
from cockpit.engines.notes import Answer, Note
from cockpit.engines.planner import EngineChoice
from cockpit.engines.samples import Samples
from cockpit.errors import OutOfTime, Skip, raise_if_exhausted, reason_of
from cockpit.ranks import Sum
from cockpit.text import listed
from cockpit.transfers import sent
from cockpit.vectors import Vector, wide

CURVATURE = CaptureNeeds(replay=True, curvature=True)
# Where BackPACK cannot help, a model this small gets its diagonal from one product per element.
_BY_PRODUCTS = {"auto": 32, "diag_h": 4096}
# Probes go on until the standard error is this share of the trace.
_FINE, _ROUGH = 0.05, 0.25
_FEWEST_PROBES, _MOST_PROBES = 3, 64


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
            total = answers.step.new_sum("diagonal")
            note = answers.ranks.section("diagonal", partial(_from_backpack, answers, kind, total))
            return Answer(total.mean(), note)
        except Skip as refusal:
            raise_if_exhausted(refusal)
            if engine == "backpack" or answers.step.weights.size > _BY_PRODUCTS.get(choice, 0):
                advice = "with `engine` and `curvature` at 'auto', the trace and TICTrace need none"
                raise Skip(f"{refusal}; {advice}") from refusal
            why = f"one Hessian product per element, since {refusal}"
        answers.engines.services["diagonal"] = EngineChoice("autograd", why)
        return _by_products(answers)


def _from_backpack(answers: Answers, kind: str, total: Sum) -> Note:
    from cockpit.engines.backpack.diagonal import diagonal
    from cockpit.engines.backpack.twin import Unsupported, UnsupportedBatch

    step, note = answers.step, Note()
    extensions, has_penalty = dict[str | None, None](), False
    try:
        if (samples := _samples_in_time(answers)) is None:
            raise Unsupported("it rests on the self-check, for which the budget has no time")
        for index, (batch, size) in enumerate(samples.sizes.items()):
            plan = samples.plans[batch]
            if plan.no_diagonal:
                raise Unsupported(plan.no_diagonal)
            try:
                seed = answers.seed(f"ggn {index}") + answers.ranks.rank
                found = diagonal(step, batch, size, kind, seed, answers.engines.curvature == "auto")
            except Unsupported as refusal:
                # Ignored labels come and go; the rest would cost a replay at every step to learn.
                plan.no_diagonal = None if isinstance(refusal, UnsupportedBatch) else str(refusal)
                raise
            for position, part in found.values.items():
                total[position].add_(part)
            note |= Note.of(ggn=not found.is_hessian, resampled=found.resampled)
            extensions[found.extension], has_penalty = None, has_penalty or found.has_penalty
    except Exception as error:
        raise_if_exhausted(error)
        why = str(error) if isinstance(error, Unsupported) else reason_of(error)
        raise Skip(f"BackPACK gives no diagonal here: {why}") from error
    why = f"BackPACK's {listed(filter(None, extensions))}"
    why += ", plus the penalty's diagonal" * has_penalty
    answers.engines.services["diagonal"] = EngineChoice("backpack", why)
    return note | Note.of(estimate=kind == "diag_ggn_mc")


def _samples_in_time(answers: Answers) -> Samples | None:
    """None if finding them takes too long and probes may stand in, which need no samples."""
    engines = answers.engines
    if engines.curvature != "auto" or engines.engine == "backpack":
        return answers.samples
    if engines.is_check_too_long and limits.current().deadline < math.inf:
        return None
    try:
        return answers.samples
    except OutOfTime:
        return None


def _by_products(answers: Answers) -> Answer:
    hessian, note = answers[HessianProducts()]
    weights = answers.step.weights
    unit, found = (Vector(wide(w.new_zeros(w.shape)) for w in weights.outline) for _ in range(2))
    for position, part in enumerate(unit):
        for element in limits.paced(range(part.numel()), part.numel()):
            part.view(-1)[element] = 1
            found[position].view(-1)[element] = hessian(unit)[position].reshape(-1)[element]
            part.view(-1)[element] = 0
    return Answer(weights.part_of(found), note)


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
                raise_if_exhausted(refusal)
                if engines.curvature != "auto" or engines.engine == "backpack":
                    raise
                why = str(refusal).partition(";")[0]
            else:
                engines.services["trace"] = engines.services["diagonal"]
                return Answer(diagonal.summed(part.sum() for part in diagonal), note)
        found, probes = _hutchinson(answers, self.probes)
        engines.services["trace"] = EngineChoice("autograd", f"{probes} Hutchinson probes: {why}")
        return found


def _hutchinson(answers: Answers, probes: int | None) -> tuple[Answer, int]:
    """The mean of vᵀHv over random signs v (Hutchinson, 1989), and how many were used."""
    hessian, note = answers[HessianProducts()]
    generator, rounds = answers.generator("hutchinson"), Rounds(answers.ranks)
    # Element j of v ⊙ Hv is Hⱼⱼ plus noise, and their sum has twice the sum of their variances.
    # Unlike the spread of a few such sums, that is known well after three probes.
    sums, squares = answers.step.weights.zeros(), 0.0
    while True:
        signs = random_signs(answers.step.weights, generator)
        product = hessian(signs, diagonal_only=True)
        if not math.isfinite(squares := squares + product.squared_norm):
            raise Skip("a Hessian product is not finite")
        torch._foreach_addcmul_(sums, signs, product)
        del signs, product
        (may_be_rough, is_late), n = rounds.next(), rounds.count
        if n >= (probes or _FEWEST_PROBES):
            means = [total / n for total in sums.summed(part.sum() for part in sums)]
            stderr = math.sqrt(
                2 * max(squares - sums.like(sums).squared_norm / n, 0) / (n * (n - 1))
            )
            share = _ROUGH * (1 if n < 12 else 2) if may_be_rough else _FINE
            will_do = stderr <= share * abs(sum(means))
            if probes or will_do or is_late or n == _MOST_PROBES:
                return Answer(means, note | Note.of(stderr, estimate=True)), n


def random_signs(like: Vector, generator: torch.Generator) -> Vector:
    bits = (
        torch.randint(2, p.shape, generator=generator, dtype=torch.int8, device="cpu")
        for p in like.outline
    )
    return like.part_of(
        wide(sent(2 * b - 1, p.device).to(p.dtype)) for b, p in zip(bits, like.outline, strict=True)
    )
