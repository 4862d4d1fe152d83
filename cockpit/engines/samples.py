"""One sweep over the samples' gradients, whichever engines serve them, and their losses."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from operator import add, or_
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.micro_batch import MicroBatch
from cockpit.capture.reader import LossParts
from cockpit.capture.replay import Replay, replay
from cockpit.capture.step import CapturedStep
from cockpit.engines import autograd
from cockpit.engines.blocks import Block, Shifted, zero_block
from cockpit.engines.layers.sites import Tap
from cockpit.engines.layout import possible_layouts
from cockpit.engines.notes import Note
from cockpit.engines.planner import EngineChoice, Plan, Planner, operations_of
from cockpit.errors import Skip
from cockpit.vectors import Vector, wide

Shares = Iterator[tuple[int, slice, Block | None]]


class Samples:
    """This rank's samples of a step, numbered through its micro-batches.

    Attributes:
        own_count: How many there are.
        count: B, over all ranks.
    """

    def __init__(self, step: CapturedStep, planner: Planner) -> None:
        self._step, self.ranks = step, step.ranks
        batches = [part for batch in step.batches if batch.sketches for part in batch.parts()]
        self.plans = {batch: planner.plan_for(step, batch) for batch in batches}
        self.sizes = {batch: plan.batch_size(batch) for batch, plan in self.plans.items()}
        self.own_count = sum(self.sizes.values())
        if not self.own_count:
            raise Skip("the loss has no samples that reach the tracked parameters")
        self.count = step.ranks.merge("batch size", self.own_count, add)
        # A block holds each sample's share of the scaled gradient; gₙ is that times this.
        self.factor = self.count / (step.scale * step.ranks.size)
        self._resampled = False

    @property
    def note(self) -> Note:
        coupled = any(plan.coupled for plan in self.plans.values())
        return Note.of(coupled=coupled, resampled=self._resampled) | self.axis_note

    @property
    def axis_note(self) -> Note:
        axes = [int(plan.time_first) for plan in self.plans.values() if plan.guessed]
        return Note(frozenset({"guessed"}), None, (axes[0], self.count)) if axes else Note()

    def services(self) -> dict[str, EngineChoice]:
        """Per parameter, the slowest engine that any micro-batch needed."""
        found = dict.fromkeys(self._step.names, EngineChoice("none", "it got no gradient"))
        for plan in self.plans.values():
            for position, service in plan.services.items():
                if found[self._step.names[position]].engine != "autograd":
                    found[self._step.names[position]] = service
        return found

    def replayed_gradient(self) -> Vector | None:
        """The mean of gₙ, if replays draw other dropout masks and it is thus not the user's."""
        may_be = any(batch.may_be_resampled for batch in self.plans)
        if not self.ranks.merge("may be resampled", may_be, or_):
            return None
        total = self._step.weights.zeros()
        for batch in (batch for batch in self._step.batches if batch.sketches):
            for position, gradient in self._replay(batch).gradient.items():
                total[position].add_(gradient, alpha=1 / self._step.scale)
        if not self.ranks.merge("resampled", self._resampled, or_):
            return None
        self.ranks.average("replayed gradient", total)
        return total

    def blocks(self) -> Iterator[tuple[int, slice, Block]]:
        """Every tracked parameter for every sample, once."""
        start, offsets = 0, self._penalty_shares
        for batch, size in self.sizes.items():
            for position, rows, block in self._shares(batch, size) if size else ():
                weight = self._step.weights[position]
                if not weight.numel():
                    continue
                block = block or zero_block(rows.stop - rows.start, weight)
                block = Shifted(block, offsets[position]) if position in offsets else block
                yield position, slice(start + rows.start, start + rows.stop), block
            start += size

    @cached_property
    def _penalty_shares(self) -> dict[int, Tensor]:
        """What belongs to no sample is divided among them all."""
        shares: dict[int, Tensor] = {}
        for batch in (batch for batch, plan in self.plans.items() if plan.has_penalty):
            penalty = autograd.penalty_gradient(self._replay(batch), self._step.scale)
            for position, part in penalty.items():
                if part.any():
                    shares[position] = wide(part).flatten() / self.count + shares.get(position, 0)
        penalised = sorted(self.ranks.merge("penalised", set(shares), or_))
        for position in set(penalised).difference(shares):
            shares[position] = wide(torch.zeros_like(self._step.weights[position])).flatten()
        self.ranks.total("penalty", [shares[position] for position in penalised])
        return shares

    def _shares(self, batch: MicroBatch, size: int) -> Shares:
        plan, everyone = self.plans[batch], slice(0, size)
        for position in range(len(self._step.weights)):
            if position not in plan.services:
                yield position, everyone, None
        if plan.served_by("backpack"):
            from cockpit.engines.backpack import batch_grad

            yield from batch_grad.sample_shares(self._step, batch, size)
            return
        tap, again = batch.observed, None
        if tap is None or tap.failures or not plan.observable:
            tap, again = self._tapped_replay(batch, plan, size)
        if slow := plan.served_by("autograd"):
            assert again is not None
            yield from autograd.sample_shares(again, plan.row_layouts, plan.norms, size, slow)
        for position in plan.served_by("layers"):
            yield position, everyone, tap.block(position)

    def _tapped_replay(self, batch: MicroBatch, plan: Plan, size: int) -> tuple[Tap, Replay]:
        taps = []

        def tapping(again: Replay) -> AbstractContextManager[None]:
            if operations_of(again.nodes) != plan.operations:
                plan.provisional = True
                raise Skip("the model's graph changed without notice; the next step checks it anew")
            taps.append(Tap(plan.sites, size))
            return taps[-1].attached(again.nodes, again.position)

        again = self._replay(batch, during_backward=tapping, one_pass=not plan.needs_live_graph)
        return taps[-1], again

    def _replay(self, batch: MicroBatch, **options: Any) -> Replay:
        again = replay(self._step, batch, **options)
        self._resampled |= again.resampled
        return again


def sample_losses(samples: Samples, loss: float) -> Tensor | None:
    """ℓₙ in float64 on the CPU, or None if the loss code does not reveal them."""
    sizes = {batch: size for batch, size in samples.sizes.items() if size}
    shares = [_shares(batch, samples.plans[batch], size) for batch, size in sizes.items()]
    known = [share for share in shares if share is not None]
    if samples.ranks.merge("unknown losses", len(known) < len(shares), or_):
        return None
    joined = samples.ranks.joined("sample losses", torch.cat(known)) / samples.ranks.size
    return len(joined) * joined + (loss - joined.sum())


def _shares(batch: MicroBatch, plan: Plan, size: int) -> Tensor | None:
    """Each sample's part of the batch's loss."""
    parts = [_from_graph(part, plan, size) for part in batch.loss_parts or ()]
    known = [part for part in parts if part is not None]
    from_graph = torch.stack(known).sum(0) if known and len(known) == len(parts) else None
    given = batch.info.individual_losses
    layout = given is not None and next(possible_layouts(given.shape, size, plan.time_first), None)
    if given is None or not layout:
        return from_graph
    shares = layout.split(given.cpu().double(), size).flatten(1).sum(1)
    if shares.sum() == 0:
        return from_graph
    # Given losses may or may not hold the penalty, which is no part of the factor between them.
    if plan.has_penalty and not math.isclose(shares.mean(), batch.loss, rel_tol=1e-5):
        return from_graph
    return shares * (batch.loss / shares.sum())


def _from_graph(part: LossParts, plan: Plan, size: int) -> Tensor | None:
    shape = part.output_shape or part.chain.shape
    layout = next(possible_layouts(shape, size, plan.time_first), None)
    # Past an operation that the chain does not know, only a plain first axis can be trusted,
    # unless that operation is a layer inside a model that returns its own loss.
    certain = part.output_shape is not None or part.starts_at_layer
    if layout is None or not (certain or (shape[0] == size and not plan.time_first)):
        return None
    owners = part.chain.move(layout.spread(torch.arange(size, dtype=torch.int32), shape))
    if part.has_class_axis:
        first, last = owners.select(1, 0), owners.select(1, -1)
    else:
        flat = owners.reshape(*part.values.shape, -1)
        first, last = flat[..., 0], flat[..., -1]
    if not torch.equal(first, last):
        return None  # one number of the loss spans several samples
    values = part.values.cpu().double().flatten()
    return values.new_zeros(size).index_add_(0, first.flatten(), values)
