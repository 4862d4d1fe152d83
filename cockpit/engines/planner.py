"""Decide, test and remember how each parameter's per-sample gradients are obtained.

With random weights w, Σ wₙgₙ from the engine must equal a backward pass whose rows are scaled by
w. That exposes a wrong batch axis and a missed use of a weight; a plain sum only the second.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cockpit import limits
from cockpit.capture.graph import (
    Edge,
    Leaves,
    Node,
    edge_of,
    inputs_of,
    leading_to,
    operand,
    unpack_hooks,
    walk,
)
from cockpit.capture.groups import RowSource
from cockpit.capture.micro_batch import MicroBatch
from cockpit.capture.precision import disagreeing, sketch
from cockpit.capture.reader import routes_by_data
from cockpit.capture.replay import Replay, replay
from cockpit.capture.step import CapturedStep
from cockpit.capture.users_graph import UsersGraph, can_be_called_by_hand
from cockpit.engines.autograd import uses_batch_statistics, weighted_passes
from cockpit.engines.batch_axis import best_guess, size_candidates
from cockpit.engines.coupling import Coupling, Placed, find_coupling
from cockpit.engines.layers.sites import SingleTap, SitePlan, Tap, uses_of_parameters
from cockpit.engines.layout import Layout, sample_weights
from cockpit.errors import Skip, raise_if_exhausted, reason_of
from cockpit.meter import CHECK, SAMPLES, Meter
from cockpit.transfers import Reading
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
    # The model mixes the samples.
    coupled: bool = False
    # It is one of several calls, and on a single sample.
    is_single: bool = False
    # Nothing in the model tells its samples from its positions.
    guessed: bool = False
    has_penalty: bool = False
    # Some rule or engine calls on the graph after the backward pass.
    needs_live_graph: bool = True
    # It holds for the batch that was checked, and the next one needs a check of its own.
    provisional: bool = False
    # The size of that batch, if no input or output has it.
    replayed_size: int | None = None
    # Why BackPACK cannot give the diagonal for graphs like this.
    no_diagonal: str | None = None

    @property
    def observable(self) -> bool:
        """Whether the user's own backward pass gives all that is needed."""
        return not (self.needs_live_graph or self.has_penalty)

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
    lengths = [n for row in batch.rows for n in row.shape[:2]]
    fits = tuple(n == size or n == sizes[1] * sizes[2] for n in lengths for size in sizes[:3])
    return batch.signature, coincidences, fits, tuple(map(len, batch.input_shapes))


def check(step: CapturedStep, again: Replay, engine: str) -> Plan:
    """Make a plan from a replay, or from its view of one part."""
    batch = again.batch
    if not again.rows:
        return Plan(None, has_penalty=True)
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
        plan.replayed_size, plan.provisional = guess.size, guess.source >= 0
    plan.provisional |= batch.routed and _is_routed_among_the_weights(again)
    if guess.axes is None or guess.survey is None:
        alone = EngineChoice("autograd", "the batch has one sample")
        if batch.focus is not None and engine in ("auto", "layers"):
            alone = EngineChoice("layers", "each call has one sample")
            plan.sites = uses_of_parameters(again.nodes, again.position)
            plan.is_single, plan.needs_live_graph = True, False
        plan.services = dict.fromkeys(again.active, alone)
        return plan

    weights = sample_weights(guess.size, generator)
    for place, node in enumerate(again.nodes):
        if (layout := guess.axes.norm_layout(node)) is not None and uses_batch_statistics(node):
            plan.norms[place] = layout
    plan.coupled = bool(plan.norms or guess.samples_interact or again.entangled)
    plan.provisional |= any(
        layout.runs for at in guess.axes.apart.values() for layout in at.values()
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


def _is_routed_among_the_weights(again: Replay) -> bool:
    """A loss that only picks from the rows, as one that packs its tokens, changes no plan."""
    rows = {row.edge for row in again.rows}
    above = walk(again.tops, rows.__contains__)
    has_weights = any(again.is_parameter(edge) for node in above for edge in inputs_of(node))
    return has_weights or routes_by_data(walk(rows))


def _check_layers(
    step: CapturedStep, again: Replay, plan: Plan, weights: Tensor, unserved: dict[int, str]
) -> None:
    tap = Tap(plan.sites, len(weights))
    with tap.attached(again.nodes, again.position, again):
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
                gaps[position] = _gap(again, found, expected.pop(position, None))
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
    gaps = {at: _gap(again, sums.get(at), expected.get(at)) for at in again.active}
    if wrong := disagreeing(gaps, again.tolerance):
        raise Skip(
            f"BackPACK's per-sample gradients of {step.names[wrong[0]]} are missing or wrong, as "
            "they are for unknown layers, tied weights, padding other than zeros, a batch axis "
            f"other than 0 and gradients through h_n; {advice}"
        )
    plan.services = dict.fromkeys(again.active, EngineChoice("backpack", "BatchGrad"))


def _gap(again: Replay, found: Tensor | None, expected: Tensor | None) -> Reading:
    """The largest error, and the largest element."""
    if again.digest and found is not None:
        found = again.digest(found)
    if expected is None:
        return Reading([0.0 if found is None else found.abs().max(), 0.0])
    expected = wide(expected).flatten()
    error = expected if found is None else found.sub_(expected)
    return Reading([error.abs().max(), expected.abs().max()])


_MOST_PLANS = 64
# Output gradients, each with an input of about its size, that may outlive their backward pass.
_KEPT_VALUES = 2**25


class Observed(NamedTuple):
    """What the user's own backward pass gave for one part of a batch."""

    tap: Tap
    plan: Plan


class Planner:
    def __init__(self, engine: str, meter: Meter) -> None:
        self._engine, self._meter = engine, meter
        self._plans: dict[object, Plan] = {}
        self._couplings: dict[object, Coupling] = {}

    def knows(self, kind: tuple[Any, ...]) -> bool:
        return kind in self._couplings

    def plans_for(
        self, step: CapturedStep, batch: MicroBatch
    ) -> tuple[dict[MicroBatch, Plan], Coupling]:
        """One for each of its parts. They share a replay, if any of them needs one."""

        @cache
        def whole() -> Replay:
            again = replay(step, batch, lean=True)
            again.gradient.clear()  # as large as the model, and not needed here
            again.digest = sketch if step.is_sharded else None
            return again

        account, plans = SAMPLES if self._plans else CHECK, {}
        for part in batch.parts:
            seen = part.observed
            plan = seen.plan if seen else self._plans.get(plan_key(part))
            is_stale = plan is None or (seen.tap.failures if seen else plan.provisional)
            if plan is None or is_stale or plan.services.keys() != part.sketches.keys():
                part.observed = None
                with self._meter(account):
                    plan = self._keep(plan_key(part), check(step, whole().of(part), self._engine))
            plans[part] = plan
        with self._meter(account):
            return plans, self._coupling(batch, plans, whole)

    def _keep(self, key: object, plan: Plan) -> Plan:
        if len(self._plans) >= _MOST_PLANS:
            self._plans.pop(next(iter(self._plans)))
        self._plans[key] = plan
        return plan

    def _coupling(
        self, batch: MicroBatch, plans: dict[MicroBatch, Plan], whole: Callable[[], Replay]
    ) -> Coupling:
        sizes = {part: size for part, plan in plans.items() if (size := plan.batch_size(part))}
        if sum(sizes.values()) < 2:
            return Coupling()
        known = self._couplings.get(batch.kind)
        if known is None or sum(sizes.values()) % known.width:
            parts = [Placed(whole().of(p), n, plans[p].row_layouts) for p, n in sizes.items()]
            known = find_coupling(whole(), parts)
            # A batch that is one pair may be no more than a short batch of a contrastive loss.
            if batch.pairing or known.width < sum(sizes.values()):
                self._couplings[batch.kind] = known
        return known

    @contextmanager
    def observe(
        self,
        step: CapturedStep,
        batch: MicroBatch,
        loss: Tensor,
        edges: dict[RowSource, Edge],
        last: bool,
    ) -> Iterator[None]:
        leaves = Leaves(step.parameters)
        plans = self._plans_ahead(step, batch, loss, edges)
        graphs = {
            part: leading_to(walk(edges[row] for row in part.rows), leaves.is_parameter)
            for part in plans
        }
        fits = all(_fits(plans[part], nodes) for part, nodes in graphs.items())
        singles = any(plan.is_single for plan in plans.values())
        if fits and singles:  # A weight that is computed once gets the sum over the calls.
            fits = len(set().union(*graphs.values())) == sum(map(len, graphs.values()))
        batch.observed_size = sum(_kept_values(plans[p], graphs[p]) for p in plans) if fits else 0
        # Under accumulation they would take memory that the other micro-batches need.
        alone = last and len(step.batches) == 1 and not singles
        fits &= alone or batch.observed_size * len(step.batches) <= _KEPT_VALUES
        with ExitStack() as stack:
            for part, plan in plans.items() if fits else ():
                timed = partial(self._meter, SAMPLES)
                tap = (SingleTap if plan.is_single else Tap)(
                    plan.sites, plan.batch_size(part), timed
                )
                part.observed = Observed(tap, plan)
                stack.enter_context(tap.attached(graphs[part], leaves.position))
            del graphs, loss, edges
            yield

    def _plans_ahead(
        self, step: CapturedStep, batch: MicroBatch, loss: Tensor, edges: dict[RowSource, Edge]
    ) -> dict[MicroBatch, Plan]:
        """Those that hold for the user's graph: for all of the batch's parts, or for none."""
        if not batch.objective.opaque_below_rows:
            plans = {part: self._plans.get(plan_key(part)) for part in batch.parts}
            usable = {part: plan for part, plan in plans.items() if plan and not plan.provisional}
            return usable if len(usable) == len(plans) else {}
        is_open = batch.objective.hides_layers and not any(e.is_scalar for e in edges.values())
        if is_open and self._engine in ("auto", "layers") and can_be_called_by_hand(edge_of(loss)):
            try:
                with self._meter(SAMPLES if self._plans else CHECK):
                    return self._check_in_place(step, batch, loss, edges)
            except Exception as error:
                raise_if_exhausted(error)  # Otherwise a replay serves, or says why it cannot.
        return {}

    def _check_in_place(
        self, step: CapturedStep, batch: MicroBatch, loss: Tensor, edges: dict[RowSource, Edge]
    ) -> dict[MicroBatch, Plan]:
        whole, plans = cache(partial(UsersGraph, step, batch, loss, edges)), {}
        for part in batch.parts:
            plan = self._plans.get(key := (UsersGraph, plan_key(part)))
            if plan is None or (plan.provisional and plan.observable):
                plan = self._keep(key, check(step, whole().of(part), self._engine))
            plans[part] = plan
        if all(plan.observable for plan in plans.values()):
            self._coupling(batch, plans, whole)
        return plans


def _kept_values(plan: Plan, nodes: list[Node]) -> int:
    if plan.is_single:
        return sum(math.prod(operand(nodes[s.node], s.operand).shape) for s in plan.sites)
    return sum(math.prod(Edge(nodes[place], 0).shape) for place in {s.node for s in plan.sites})


def _fits(plan: Plan, nodes: list[Node]) -> bool:
    return (
        plan.observable
        and operations_of(nodes) == plan.operations
        # Such a tensor is handed out once, and that is for the user's pass.
        and (plan.is_single or not any(unpack_hooks(nodes[site.node]) for site in plan.sites))
    )


def release_large_observations(step: CapturedStep) -> None:
    """Before the next forward pass needs the memory. A replay can stand in for them."""
    observed = [batch for batch in step.batches if all(part.observed for part in batch.parts)]
    if sum(batch.observed_size for batch in observed) > _KEPT_VALUES:
        # A replay of layers that it cannot see would take a pass for each sample.
        for batch in (batch for batch in observed if not batch.objective.hides_layers):
            for part in batch.parts:
                part.observed = None
    # That replay comes after the update, by when the loop may have changed the model's state.
    for batch in step.batches:
        for call in () if all(part.observed for part in batch.parts) else batch.objective.calls:
            with suppress(Skip):
                call.preserve()
