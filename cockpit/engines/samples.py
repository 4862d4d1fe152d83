"""One sweep over the samples' gradients, whichever engines serve them, and their losses."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, cached_property
from operator import add, or_
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.micro_batch import MicroBatch
from cockpit.capture.reader import LossParts
from cockpit.capture.replay import Replay, replay
from cockpit.capture.step import CapturedStep
from cockpit.engines import autograd
from cockpit.engines.blocks import CHUNK, Block, Dense, Shifted, pooled, zero_block
from cockpit.engines.coupling import Coupling
from cockpit.engines.layers.sites import Tap
from cockpit.engines.layout import possible_layouts
from cockpit.engines.notes import Note
from cockpit.engines.planner import EngineChoice, Plan, Planner, operations_of
from cockpit.errors import Skip
from cockpit.vectors import Vector, wide

Shares = Iterator[tuple[int, slice, Block | None]]
Replayed = Callable[[], dict[MicroBatch, tuple[Tap, Replay]]]


class Samples:
    """This rank's samples of a step, numbered through its micro-batches.

    Attributes:
        own_count: How many there are.
        count: B, over all ranks.
    """

    def __init__(self, step: CapturedStep, planner: Planner) -> None:
        self._step, self.ranks = step, step.ranks
        self.plans: dict[MicroBatch, Plan] = {}
        self.sizes: dict[MicroBatch, int] = {}
        self._couplings: dict[MicroBatch, Coupling] = {}
        for batch in (batch for batch in step.batches if batch.sketches):
            plans, coupling = planner.plans_for(step, batch)
            self.plans |= plans
            self.sizes |= {p: plan.batch_size(p) // coupling.width for p, plan in plans.items()}
            self._couplings[batch] = coupling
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
        coupled |= any(coupling.links_samples for coupling in self._couplings.values())
        return Note.of(coupled=coupled, resampled=self._resampled) | self.axis_note

    @property
    def axis_note(self) -> Note:
        axes = [int(plan.time_first) for plan in self.plans.values() if plan.guessed]
        note = Note(frozenset({"guessed"}), None, (axes[0], self.count)) if axes else Note()
        kind = next(filter(None, map(self._kind_of_sample, self._couplings)), None)
        return note if kind is None else note._replace(samples=(kind, self.count))

    def _kind_of_sample(self, batch: MicroBatch) -> str | None:
        if batch.split:
            are_single = all(self.sizes[part] == 1 for part in batch.split)
            return "a call" if are_single else "a row of one of several calls"
        return {2: "a pair of rows", 3: "a triple of rows"}.get(self._couplings[batch].width)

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
        may_be = any(batch.may_be_resampled for batch in self._couplings)
        if not self.ranks.merge("may be resampled", may_be, or_):
            return None
        total = self._step.new_sum("replayed gradient")
        for batch in (batch for batch in self._step.batches if batch.sketches):
            for position, gradient in self._replay(batch).gradient.items():
                total[position].add_(gradient, alpha=1 / self._step.scale)
        if not self.ranks.merge("resampled", self._resampled, or_):
            return None
        return total.mean()

    def blocks(self) -> Iterator[tuple[int, slice, Block]]:
        """Every tracked parameter for every sample, once."""
        start, offsets = 0, self._penalty_shares
        for batch in self._couplings:
            for position, rows, block in self._shares(batch):
                weight = self._step.weights.outline[position]
                if not weight.numel():
                    continue
                block = block or zero_block(rows.stop - rows.start, weight)
                block = Shifted(block, offsets[position]) if position in offsets else block
                yield position, slice(start + rows.start, start + rows.stop), block
            start += sum(self.sizes[part] for part in batch.parts)

    @cached_property
    def _penalty_shares(self) -> dict[int, Tensor]:
        """What belongs to no sample is divided among them all."""
        shares: dict[int, Tensor] = {}
        for batch in self._couplings:
            if not any(self.plans[part].has_penalty for part in batch.parts):
                continue
            penalty = autograd.penalty_gradient(self._replay(batch, lean=True), self._step.scale)
            for position, part in penalty.items():
                if part.any():
                    shares[position] = wide(part).flatten() / self.count + shares.get(position, 0)
        penalised = sorted(self.ranks.merge("penalised", set(shares), or_))
        for position in set(penalised).difference(shares):
            shares[position] = wide(
                torch.zeros_like(self._step.weights.outline[position])
            ).flatten()
        self.ranks.total("penalty", [shares[position] for position in penalised])
        return shares

    def _shares(self, batch: MicroBatch) -> Shares:
        shares = self._shares_of_parts(batch)
        return _stacked(shares) if batch.split else shares

    def _shares_of_parts(self, batch: MicroBatch) -> Shares:
        start, replayed = 0, cache(lambda: self._tapped_replay(batch))
        for part in (part for part in batch.parts if self.sizes[part]):
            for position, rows, block in self._shares_of(part, self._couplings[batch], replayed):
                yield position, slice(start + rows.start, start + rows.stop), block
            start += self.sizes[part]

    def _shares_of(self, part: MicroBatch, coupling: Coupling, replayed: Replayed) -> Shares:
        plan, everyone = self.plans[part], slice(0, self.sizes[part])
        size = plan.batch_size(part)
        members = None if coupling.width == 1 else coupling.members(size)
        for position in range(len(self._step.weights)):
            if position not in plan.services:
                yield position, everyone, None
        if plan.served_by("backpack"):
            from cockpit.engines.backpack import batch_grad

            if members is not None:
                raise Skip("BackPACK knows no samples of several rows; use engine='auto'")
            yield from batch_grad.sample_shares(self._step, part, size)
            return
        fast = plan.served_by("layers")
        if part.observed is not None:
            tap = part.observed.tap
        else:
            tap, again = replayed()[part]
            fast, slow = (
                ([], list(plan.services)) if plan.is_single else (fast, plan.served_by("autograd"))
            )
            if slow:
                samples = torch.arange(size, device="cpu")[:, None] if members is None else members
                for some in self._step.in_turns(slow):
                    yield from autograd.sample_shares(
                        again, plan.row_layouts, plan.norms, samples, some
                    )
        for position in fast:
            block = tap.block(position)
            yield position, everyone, block if members is None else block and pooled(block, members)

    def _tapped_replay(self, batch: MicroBatch) -> dict[MicroBatch, tuple[Tap, Replay]]:
        taps: dict[MicroBatch, Tap] = {}
        plans = {part: self.plans[part] for part in batch.parts if self.sizes[part]}

        def tapping(again: Replay) -> ExitStack:
            with ExitStack() as stack:
                for part, plan in plans.items():
                    view = again.of(part)
                    if operations_of(view.nodes) != plan.operations:
                        plan.provisional = True
                        raise Skip(
                            "the model's graph changed without notice; the next step checks it anew"
                        )
                    taps[part] = Tap([] if plan.is_single else plan.sites, plan.batch_size(part))
                    stack.enter_context(taps[part].attached(view.nodes, view.position))
                return stack.pop_all()

        one_pass = not any(plan.needs_live_graph or plan.is_single for plan in plans.values())
        again = self._replay(batch, during_backward=tapping, one_pass=one_pass, lean=True)
        return {part: (tap, again.of(part)) for part, tap in taps.items()}

    def _replay(self, batch: MicroBatch, **options: Any) -> Replay:
        again = replay(self._step, batch, **options)
        self._resampled |= again.resampled
        return again


def _stacked(shares: Shares) -> Shares:
    """Hundreds of single rows, one from each call, would take longer than their values do."""
    runs: dict[int, tuple[int, list[Tensor]]] = {}
    held = 0

    def flushed(positions: list[int]) -> Shares:
        for position in positions:
            start, rows = runs.pop(position)
            yield position, slice(start, start + len(rows)), Dense(torch.cat(rows))

    for position, rows, block in shares:
        is_small = block is not None and block.count == 1 and block.size <= CHUNK // 8
        if position in runs and not is_small:
            yield from flushed([position])
        if block is None or not is_small:
            yield position, rows, block
            continue
        runs.setdefault(position, (rows.start, []))[1].append(block.rows(slice(None)))
        if (held := held + block.size) > CHUNK:
            yield from flushed(list(runs))
            held = 0
    yield from flushed(list(runs))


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
    is_by_row = size == plan.batch_size(batch)
    parts = [_from_graph(part, plan, size) for part in batch.loss_parts or () if is_by_row]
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
    owners = part.chain.move(
        layout.spread(torch.arange(size, dtype=torch.int32, device="cpu"), shape)
    )
    if part.has_class_axis:
        first, last = owners.select(1, 0), owners.select(1, -1)
    else:
        flat = owners.reshape(*part.values.shape, -1)
        first, last = flat[..., 0], flat[..., -1]
    if not torch.equal(first, last):
        return None  # one number of the loss spans several samples
    values = part.values.double().flatten()
    return values.new_zeros(size).index_add_(0, first.flatten(), values)
