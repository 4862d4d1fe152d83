"""Remember the self-check's plans, and watch the user's backward pass where one allows it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from cockpit.capture.graph import Edge, Node, leaf_of, unpacks_lazily
from cockpit.capture.micro_batch import MicroBatch
from cockpit.capture.step import CapturedStep
from cockpit.engines.layers.tap import Tap
from cockpit.engines.plan import Plan, plan_key
from cockpit.engines.self_check import check
from cockpit.meter import FIXED, SAMPLES, Meter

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
        if (
            plan is None
            or plan.provisional
            or failed
            or plan.services.keys() != batch.sketches.keys()
        ):
            batch.observed = None
            if len(self._plans) >= _MOST_PLANS:
                self._plans.pop(next(iter(self._plans)))
            with self._meter(SAMPLES if self._plans else FIXED):
                plan = self._plans[key] = check(step, batch, self._engine, self._loss_couples)
        return plan

    @contextmanager
    def observe(
        self, step: CapturedStep, batch: MicroBatch, nodes: list[Node], last: bool
    ) -> Iterator[None]:
        plan = self._plans.get(plan_key(batch))
        if plan is None or not _fits(plan, nodes):
            yield
            return
        places = {site.node for site in plan.sites}
        batch.observed_size = sum(math.prod(Edge(nodes[place], 0).shape) for place in places)
        # Under accumulation they would take memory that the other micro-batches need.
        alone = last and len(step.batches) == 1
        if not alone and batch.observed_size * len(step.batches) > _KEPT_VALUES:
            yield
            return
        positions = {id(parameter): i for i, parameter in enumerate(step.parameters)}
        batch.observed = Tap(plan.sites, plan.batch_size(batch), partial(self._meter, SAMPLES))
        with batch.observed.attached(nodes, lambda edge: positions.get(id(leaf_of(edge.node)))):
            yield


def _fits(plan: Plan, nodes: list[Node]) -> bool:
    return (
        plan.observable
        and tuple(node.name() for node in nodes) == plan.operations
        # Such a tensor is handed out once, and that is for the user's pass.
        and not any(unpacks_lazily(nodes[site.node]) for site in plan.sites)
    )


def release_large_observations(step: CapturedStep) -> None:
    """Before the next forward pass needs the memory. A replay can stand in for them."""
    if sum(batch.observed_size for batch in step.batches if batch.observed) > _KEPT_VALUES:
        for batch in step.batches:
            batch.observed = None
