"""Decide, and test, how each parameter's per-sample gradients are obtained.

With random weights w, Σ wₙgₙ from the engine must equal a backward pass whose rows are scaled by
w. That exposes a wrong batch axis and a missed use of a weight; a plain sum only the second.
"""

import torch
from torch import Tensor

from cockpit.capture.micro_batch import MicroBatch
from cockpit.capture.precision import disagreeing
from cockpit.capture.replay import replay
from cockpit.capture.replayed import Replay
from cockpit.capture.step import CapturedStep
from cockpit.engines.autograd import weighted_passes
from cockpit.engines.backpack import batch_grad
from cockpit.engines.batch_axis import Guess, best_guess
from cockpit.engines.blocks import Block
from cockpit.engines.layers.tap import Tap
from cockpit.engines.layout import sample_weights
from cockpit.engines.plan import Plan, Service, size_candidates
from cockpit.engines.probe import loss_couples_samples, mixing_norms
from cockpit.errors import Skip, reason_of
from cockpit.vectors import wide

# Without a second derivative the test for coupling cannot run. These losses couple nothing.
_SEPARATE_LOSSES = ("CtcLoss", "MultiMarginLoss", "MultilabelMarginLoss")


def check(
    step: CapturedStep, batch: MicroBatch, engine: str, loss_couples: dict[object, bool]
) -> Plan:
    """Make a plan from a replay. `loss_couples` remembers that one answer by signature."""
    again = replay(step, batch)
    if not again.rows:
        return Plan(None, has_penalty=True)
    again.gradient.clear()  # as large as the model, and not needed here
    generator = torch.Generator().manual_seed(0)
    guess = best_guess(step, again, generator)
    places = {node: place for place, node in enumerate(again.nodes)}
    plan = Plan(
        guess.source,
        guess.time_first,
        tuple(node.name() for node in again.nodes),
        guess.layouts,
        has_penalty=again.has_penalty,
    )
    if not 0 <= guess.source < len(size_candidates(batch)):
        plan.replayed_size, plan.provisional = guess.size, True
    plan.provisional |= batch.routed
    if guess.findings is None or guess.survey is None:
        plan.services = dict.fromkeys(again.active, Service("autograd", "the batch has one sample"))
        return plan

    weights = sample_weights(guess.size, generator)
    if batch.signature not in loss_couples:
        loss_couples[batch.signature] = _loss_couples(again, guess, weights)
    plan.norms = {places[node]: layout for node, layout in mixing_norms(guess.findings).items()}
    plan.coupled = bool(
        plan.norms or guess.samples_interact or again.entangled or loss_couples[batch.signature]
    )
    if engine == "autograd":
        plan.services = dict.fromkeys(again.active, Service("autograd", "engine='autograd'"))
    elif engine == "backpack":
        _check_backpack(step, again, plan, weights)
    else:
        plan.provisional |= guess.survey.provisional
        plan.sites = guess.survey.sites
        _check_layers(step, again, plan, weights, guess.survey.unserved)
    return plan


def _loss_couples(again: Replay, guess: Guess, weights: Tensor) -> bool:
    # A table of pairs gives a hinge away, whose Hessian is zero.
    in_rows = max(row.shape.count(guess.size) for row in again.rows)
    if any(shape[:2] == (guess.size,) * 2 for shape in again.batch.loss_shapes) and in_rows < 2:
        return True
    try:
        return loss_couples_samples(again, guess.layouts, weights)
    except RuntimeError as error:
        plain_text = str(error).replace("_", "").lower()
        return not any(name.lower() in plain_text for name in _SEPARATE_LOSSES)


def _check_layers(
    step: CapturedStep, again: Replay, plan: Plan, weights: Tensor, unserved: dict[int, str]
) -> None:
    tap = Tap(plan.sites, len(weights))
    with tap.attached(again.nodes, again.position):
        again.differentiate([again.loss], [again.loss.new_full((), step.scale)])
    refused = dict(unserved)
    expected = weighted_passes(again, plan)(weights)
    gaps = {}
    for position in again.active:
        if position not in refused:
            try:
                found = _weighted_sum(tap.block(position), weights)
                gaps[position] = _gap(found, expected.pop(position, None))
            except Exception as error:
                refused[position] = f"its rule raised {reason_of(error)}"
    refused |= dict.fromkeys(_failing(gaps, again.tolerance), "its rule failed the self-check")

    for position in again.active:
        rules = " and ".join(sorted(tap.operations[position])) or "no sample reaches it"
        served = Service("layers", rules)
        plan.services[position] = (
            Service("autograd", refused[position]) if position in refused else served
        )
    plan.sites = [site for site in plan.sites if not site.parameters <= refused.keys()]
    plan.needs_live_graph = bool(refused) or tap.needs_live_graph


def _check_backpack(step: CapturedStep, again: Replay, plan: Plan, weights: Tensor) -> None:
    advice = "use engine='auto'"
    expected = weighted_passes(again, plan)(weights)
    sums: dict[int, Tensor | None] = dict.fromkeys(again.active)
    try:
        for position, rows, block in batch_grad.sample_shares(step, again.batch, len(weights)):
            part, earlier = _weighted_sum(block, weights[rows]), sums[position]
            sums[position] = part if earlier is None or part is None else earlier + part
    except Exception as error:
        cause = reason_of(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        raise Skip(f"BackPACK cannot handle this model ({cause}); {advice}") from error
    gaps = {position: _gap(found, expected.get(position)) for position, found in sums.items()}
    if wrong := _failing(gaps, again.tolerance):
        raise Skip(
            f"BackPACK's per-sample gradients of {step.names[wrong[0]]} are missing or wrong, as "
            "they are for unknown layers, tied weights, padding other than zeros, a batch axis "
            f"other than 0 and gradients through h_n; {advice}"
        )
    plan.services = dict.fromkeys(again.active, Service("backpack", "BatchGrad"))


def _weighted_sum(block: Block | None, weights: Tensor) -> Tensor | None:
    return None if block is None else block.weighted_sum(weights)


def _gap(found: Tensor | None, expected: Tensor | None) -> tuple[float, float]:
    """The largest error, and the largest element."""
    if expected is None:
        return (0.0 if found is None else float(found.abs().max())), 0.0
    expected = wide(expected).flatten()
    error = expected if found is None else found.sub_(expected)
    return float(error.abs().max()), float(expected.abs().max())


def _failing(gaps: dict[int, tuple[float, float]], tolerance: float) -> list[int]:
    errors = {position: error for position, (error, _) in gaps.items()}
    return disagreeing(errors, {position: size for position, (_, size) in gaps.items()}, tolerance)
