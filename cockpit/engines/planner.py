"""Decide, test and remember how each parameter's per-sample gradients are obtained.

With random weights w, Σ wₙgₙ from the engine must equal a backward pass whose rows are scaled by
w. That exposes a wrong batch axis and a missed use of a weight; a plain sum only the second.
"""

import math
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cockpit import limits
from cockpit.capture.calls import Output
from cockpit.capture.graph import (
    RESHAPES,
    Edge,
    Leaves,
    Node,
    edge_of,
    inputs_of,
    signed,
    unpack_hooks,
    walk,
)
from cockpit.capture.micro_batch import MicroBatch
from cockpit.capture.precision import disagreeing
from cockpit.capture.replay import Replay, replay
from cockpit.capture.step import CapturedStep
from cockpit.engines.autograd import uses_batch_statistics, weighted_passes
from cockpit.engines.batch_axis import Guess, best_guess, size_candidates
from cockpit.engines.layers.sites import SitePlan, Tap
from cockpit.engines.layout import Layout, sample_weights
from cockpit.engines.sample_axes import loss_couples_samples
from cockpit.errors import Skip, raise_if_exhausted, reason_of
from cockpit.meter import CHECK, SAMPLES, Meter
from cockpit.vectors import wide


class EngineChoice(NamedTuple):
    """Which engine serves something, and why."""

    engine: str
    reason: str


@dataclass
class Plan:
    """What the self-check found out about one kind of graph."""

    # Which entry of `size_candidates` is the batch size. None if the loss has no samples.
    size_source: int | None
    time_first: bool = False
    operations: tuple[str, ...] = ()
    row_layouts: list[Layout] = field(default_factory=list)
    norms: dict[int, Layout] = field(default_factory=dict)
    sites: list[SitePlan] = field(default_factory=list)
    services: dict[int, EngineChoice] = field(default_factory=dict)
    coupled: bool = False
    # Nothing in the model tells its samples from its positions.
    guessed: bool = False
    has_penalty: bool = False
    # Some rule or engine calls on the graph after the backward pass.
    needs_live_graph: bool = True
    # It holds for the batch that was checked, and the next one needs a check of its own.
    provisional: bool = False
    # The size of that batch, if only a replay could tell it.
    replayed_size: int | None = None
    # Why BackPACK cannot give the diagonal for graphs like this.
    no_diagonal: str | None = None

    @property
    def observable(self) -> bool:
        """Whether the user's own backward pass gives all that is needed."""
        return not (self.needs_live_graph or self.has_penalty or self.provisional)

    def batch_size(self, batch: MicroBatch) -> int:
        if self.replayed_size is not None:
            return self.replayed_size
        return 0 if self.size_source is None else size_candidates(batch)[self.size_source]

    def served_by(self, engine: str) -> list[int]:
        return [position for position, service in self.services.items() if service.engine == engine]


def operations_of(nodes: list[Node]) -> tuple[str, ...]:
    """Under the sandbox's dispatch mode, `reshape` records a view in place of an alias."""
    return tuple(node.name().replace("ReshapeAlias", "View") for node in nodes)


def plan_key(batch: MicroBatch) -> tuple[object, ...]:
    """Batches share a plan if their graphs are alike, and the same lengths happen to be equal."""
    sizes = size_candidates(batch)
    coincidences = tuple((sizes.index(size), min(size, 2)) for size in sizes)
    lengths = [n for row in batch.rows if isinstance(row, Output) for n in row.shape[:2]]
    fits = tuple(n == size or n == sizes[1] * sizes[2] for n in lengths for size in sizes[:3])
    return batch.signature, coincidences, fits


_LINEAR = ("NllLoss", "NllLoss2D", "Slice", "Transpose", "Permute", "Sum", "Mul", "Add")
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
    plan = Plan(
        guess.source,
        guess.time_first,
        operations_of(again.nodes),
        guess.layouts,
        guessed=guess.has_rival,
        has_penalty=again.has_penalty,
    )
    if not 0 <= guess.source < len(size_candidates(batch)):
        plan.replayed_size, plan.provisional = guess.size, True
    plan.provisional |= batch.routed
    if guess.axes is None or guess.survey is None:
        alone = EngineChoice("autograd", "the batch has one sample")
        plan.services = dict.fromkeys(again.active, alone)
        return plan

    weights = sample_weights(guess.size, generator)
    if batch.signature not in loss_couples:
        loss_couples[batch.signature] = _loss_couples(again, guess, weights)
    for place, node in enumerate(again.nodes):
        if (layout := guess.axes.norm_layout(node)) is not None and uses_batch_statistics(node):
            plan.norms[place] = layout
    plan.coupled = bool(
        plan.norms or guess.samples_interact or again.entangled or loss_couples[batch.signature]
    )
    if engine == "autograd":
        plan.services = dict.fromkeys(again.active, EngineChoice("autograd", "engine='autograd'"))
    elif engine == "backpack":
        _check_backpack(step, again, plan, weights)
    else:
        plan.provisional |= guess.survey.provisional
        plan.sites = guess.survey.sites
        _check_layers(step, again, plan, weights, guess.survey.unserved)
    return plan


def _is_a_plain_cross_entropy(again: Replay, guess: Guess) -> bool:
    """Whether the loss is one, over a last axis of the output that is like no other."""
    (row, *others), layout = again.rows, guess.layouts[0]
    *leading, classes = row.shape
    if others or layout.axis == len(leading) or classes in (*leading, math.prod(leading)):
        return False
    for node in walk([edge_of(again.loss)], row.edge.__eq__):
        kind = node.name().partition("Backward")[0]
        if kind == "LogSoftmax":
            if Edge(node, 0).shape[signed(node._saved_dim)] != classes:
                return False
        elif len(inputs_of(node)) != 1 or not (node.name() in RESHAPES or kind in _LINEAR):
            return False
    return True


def _loss_couples(again: Replay, guess: Guess, weights: Tensor) -> bool:
    # A table of pairs gives a hinge away, whose Hessian is zero.
    in_rows = max(row.shape.count(guess.size) for row in again.rows)
    if any(shape[:2] == (guess.size,) * 2 for shape in again.batch.loss_shapes) and in_rows < 2:
        return True
    if _is_a_plain_cross_entropy(again, guess):
        return False  # The test would take several times the memory of the logits.
    try:
        return loss_couples_samples(again, guess.layouts, weights)
    except RuntimeError as error:
        raise_if_exhausted(error)
        plain_text = str(error).replace("_", "").lower()
        return not any(name.lower() in plain_text for name in _SEPARATE_LOSSES)


def _check_layers(
    step: CapturedStep, again: Replay, plan: Plan, weights: Tensor, unserved: dict[int, str]
) -> None:
    tap = Tap(plan.sites, len(weights))
    with tap.attached(again.nodes, again.position):
        again.differentiate([again.loss], [again.loss.new_full((), step.scale)])
    refused = dict(unserved)
    expected = weighted_passes(again, plan.row_layouts, plan.norms)(weights)
    gaps = {}
    for position in again.active:
        if position not in refused:
            limits.check()
            try:
                block = tap.block(position)
                found = None if block is None else block.weighted_sum(weights)
                gaps[position] = _gap(found, expected.pop(position, None))
            except Exception as error:
                raise_if_exhausted(error)
                refused[position] = f"its rule raised {reason_of(error)}"
    refused |= dict.fromkeys(disagreeing(gaps, again.tolerance), "its rule failed the self-check")

    for position in again.active:
        rules = " and ".join(sorted(tap.operations[position])) or "no sample reaches it"
        engine = "autograd" if position in refused else "layers"
        plan.services[position] = EngineChoice(engine, refused.get(position, rules))
    plan.sites = [site for site in plan.sites if not site.parameters <= refused.keys()]
    plan.needs_live_graph = bool(refused) or tap.needs_live_graph


def _check_backpack(step: CapturedStep, again: Replay, plan: Plan, weights: Tensor) -> None:
    from cockpit.engines.backpack import batch_grad

    advice = "use engine='auto'"
    expected = weighted_passes(again, plan.row_layouts, plan.norms)(weights)
    sums: dict[int, Tensor] = {}
    try:
        for position, rows, block in batch_grad.sample_shares(step, again.batch, len(weights)):
            if block is not None:
                sums[position] = block.weighted_sum(weights[rows]) + sums.get(position, 0)
    except Exception as error:
        raise_if_exhausted(error)
        cause = reason_of(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        raise Skip(f"BackPACK cannot handle this model ({cause}); {advice}") from error
    gaps = {position: _gap(sums.get(position), expected.get(position)) for position in again.active}
    if wrong := disagreeing(gaps, again.tolerance):
        raise Skip(
            f"BackPACK's per-sample gradients of {step.names[wrong[0]]} are missing or wrong, as "
            "they are for unknown layers, tied weights, padding other than zeros, a batch axis "
            f"other than 0 and gradients through h_n; {advice}"
        )
    plan.services = dict.fromkeys(again.active, EngineChoice("backpack", "BatchGrad"))


def _gap(found: Tensor | None, expected: Tensor | None) -> tuple[float, float]:
    """The largest error, and the largest element."""
    if expected is None:
        return (0.0 if found is None else float(found.abs().max())), 0.0
    expected = wide(expected).flatten()
    error = expected if found is None else found.sub_(expected)
    return float(error.abs().max()), float(expected.abs().max())


_MOST_PLANS = 64
# Output gradients, each with an input of about its size, that may outlive their backward pass.
_KEPT_VALUES = 2**25


class Planner:
    def __init__(self, engine: str, meter: Meter) -> None:
        self._engine, self._meter = engine, meter
        self._plans: dict[object, Plan] = {}
        self._loss_couples: dict[object, bool] = {}

    def knows(self, signature: tuple[Any, ...]) -> bool:
        return signature in self._loss_couples

    def plan_for(self, step: CapturedStep, batch: MicroBatch) -> Plan:
        key = plan_key(batch)
        plan = self._plans.get(key)
        failed = batch.observed is not None and batch.observed.failures
        reaches_others = plan is not None and plan.services.keys() != batch.sketches.keys()
        if plan is None or plan.provisional or failed or reaches_others:
            batch.observed = None
            if len(self._plans) >= _MOST_PLANS:
                self._plans.pop(next(iter(self._plans)))
            with self._meter(SAMPLES if self._plans else CHECK):
                plan = self._plans[key] = check(step, batch, self._engine, self._loss_couples)
        return plan

    def observe(
        self, step: CapturedStep, batch: MicroBatch, nodes: list[Node], last: bool
    ) -> AbstractContextManager[None]:
        plan = self._plans.get(plan_key(batch))
        if plan is None or not _fits(plan, nodes):
            return nullcontext()
        places = {site.node for site in plan.sites}
        batch.observed_size = sum(math.prod(Edge(nodes[place], 0).shape) for place in places)
        # Under accumulation they would take memory that the other micro-batches need.
        alone = last and len(step.batches) == 1
        if not alone and batch.observed_size * len(step.batches) > _KEPT_VALUES:
            return nullcontext()
        batch.observed = Tap(plan.sites, plan.batch_size(batch), partial(self._meter, SAMPLES))
        return batch.observed.attached(nodes, Leaves(step.parameters).position)


def _fits(plan: Plan, nodes: list[Node]) -> bool:
    return (
        plan.observable
        and operations_of(nodes) == plan.operations
        # Such a tensor is handed out once, and that is for the user's pass.
        and not any(unpack_hooks(nodes[site.node]) for site in plan.sites)
    )


def release_large_observations(step: CapturedStep) -> None:
    """Before the next forward pass needs the memory. A replay can stand in for them."""
    if sum(batch.observed_size for batch in step.batches if batch.observed) > _KEPT_VALUES:
        for batch in step.batches:
            batch.observed = None
    # That replay comes after the update, by when the loop may have changed the model's state.
    for batch in (batch for batch in step.batches if not batch.observed):
        for call in batch.objective.calls:
            with suppress(Skip):
                call.preserve()
