"""The life of a step: what is due, its micro-batches, and the update that follows it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_

import torch

from cockpit.capture.info import Info
from cockpit.capture.loss_scale import LossScale
from cockpit.capture.parameters import TrackedParameters
from cockpit.capture.precision import fingerprint
from cockpit.capture.recorder import Recorder
from cockpit.capture.sharded_step import ShardedStep
from cockpit.capture.sharding import local_part
from cockpit.capture.step import CapturedStep, CaptureNeeds
from cockpit.capture.watcher import watching_backward
from cockpit.engines.answers import Answers, Engines
from cockpit.errors import Skip
from cockpit.quantities.base import Quantity, TwoStepQuantity
from cockpit.tracking.evaluation import (
    WHOLE_WITHOUT_SAMPLES,
    Optimizer,
    PendingUpdate,
    evaluate_pending,
    evaluate_step,
    follows_update,
)
from cockpit.tracking.log_sink import LogSink, Results
from cockpit.tracking.rank_agreement import RankAgreement
from cockpit.tracking.scheduler import Scheduler
from cockpit.tracking.updates import AwaitedUpdate, SavedUpdate, skipped

_NEEDS_WHOLE_MODEL = (
    "the parameters are sharded, so only the loss, gradient norms, distances and update sizes "
    "can be had"
)


@dataclass
class _OpenStep:
    number: int
    due: list[Quantity]
    # Only a step that something is measured on is captured.
    captured: CapturedStep | None = None
    pending: PendingUpdate | None = None
    blocks: int = 0
    interrupted: bool = False


@dataclass
class _FinishedStep:
    number: int
    fingerprint: list[float] | None = None
    # What was logged of it, by step and key.
    keys: tuple[tuple[int, str], ...] = ()


class Tracker:
    def __init__(
        self,
        scheduler: Scheduler,
        parameters: TrackedParameters,
        recorder: Recorder,
        loss_scale: LossScale,
        engines: Engines,
        sink: LogSink,
        agreement: RankAgreement,
    ) -> None:
        self.optimizer: Optimizer = None
        self.awaited: AwaitedUpdate | SavedUpdate | None = None
        self._scheduler, self._meter = scheduler, engines.meter
        self._parameters, self._recorder, self._loss_scale = parameters, recorder, loss_scale
        self._engines, self._sink = engines, sink
        self._agreement, self._ranks = agreement, agreement.ranks
        self._open: _OpenStep | None = None
        self._finished: _FinishedStep | None = None
        self._in_block = False

    @contextmanager
    def block(self, number: int, info: Info, last: bool) -> Iterator[None]:
        if self._in_block:
            raise RuntimeError("`with cockpit(step):` cannot be nested in itself")
        if self._open is not None and self._open.number != number:
            self._finish(self._open)  # the last window of an epoch may end without last=True
        if self._finished is not None and number <= self._finished.number:
            self._enter_again(number, self._finished)
            yield
            self._recorder.end_step()
            return
        step = self._open or self._begin(number)
        if step.interrupted and self._gradients_are_cleared():
            step.interrupted, step.blocks = False, 0  # the whole step is tried again
        around = partial(step.captured.backward, info, last) if step.captured else None
        self._in_block = True
        try:
            with watching_backward(around) if around else nullcontext():
                yield
        except BaseException:
            self._abandon(step)
            raise
        finally:
            self._in_block = False
        step.blocks += 1
        if last:
            self._recorder.end_step()
            self._finish(step)

    def close(self) -> None:
        ended = Skip("training ended before the next step", expected=True)
        unfinished = self._open if self._open and self._open.blocks and not self._in_block else None
        needs_ranks = unfinished is not None or bool(self.awaited and self._parameters.sharded)
        try:
            with self._agreement.closing(needs_ranks, str(ended)):
                if unfinished is not None:
                    self._finish(unfinished)
                if self.awaited is not None:
                    results, pending = self.awaited.settle(if_moved=True)
                    for key in pending.starts if pending else ():
                        results.skip(key, ended)
                    self._sink.report(results)
        finally:
            self._open = self.awaited = None
            self._recorder.close()

    def rewind(self, awaited: SavedUpdate | None) -> None:
        """Continue from a checkpoint, whose step may lie before the present one."""
        self._open, self._finished, self.awaited = None, None, awaited
        self._recorder.armed = True

    def _begin(self, number: int) -> _OpenStep:
        step = _OpenStep(number, self._agreement.due(self._scheduler, number))
        self._sink.begin(number)
        self._agreement.share_origin()
        before = self._parameters.by_name
        if self._parameters.refresh():
            self._sink.set_parameters(number, self._parameters.describe())
        now = self._parameters.by_name
        replaced = now is not before and any(before.get(n, p) is not p for n, p in now.items())
        self._agreement.compare_replicas(number, tracked=bool(step.due))
        results = self._settle_update(step, replaced)
        if self._parameters.sharded:
            refused = [quantity.key for quantity in step.due if not quantity.works_on_shards]
            results.append(skipped(number, refused, Skip(_NEEDS_WHOLE_MODEL)))
            step.due = [quantity for quantity in step.due if quantity.works_on_shards]
        self._recorder.armed = False
        if step.due or step.pending:
            quantities = *step.due, *self._pending_quantities(step)
            wanted = reduce(or_, (quantity.wants for quantity in quantities), CaptureNeeds())
            self._recorder.armed = wanted.replay
            step.captured = (ShardedStep if self._parameters.sharded else CapturedStep)(
                number,
                self._parameters,
                self._recorder,
                self._loss_scale,
                wanted,
                self._engines.planner,
                self._ranks,
            )
        self._open = step
        if results:
            self._sink.report(*results)
        return step

    def _settle_update(self, step: _OpenStep, replaced: bool) -> list[Results]:
        awaited, self.awaited = self.awaited, None
        if awaited is None or awaited.step >= step.number:
            return []
        if step.number != awaited.step + 1:
            reason = (
                "the update ends at the next step, which Cockpit did not see; number the steps "
            )
            reason += "0, 1, 2, ... and enter `with cockpit(step):` for each"
            return [skipped(awaited.step, awaited.keys, Skip(reason))]
        results, pending = awaited.settle()
        if pending is not None and (replaced or pending.names != list(self._parameters.by_name)):
            for key in pending.starts:
                results.skip(key, Skip("the tracked parameters changed", expected=True))
        else:
            step.pending = pending
        return [results]

    def _pending_quantities(self, step: _OpenStep) -> list[TwoStepQuantity]:
        keys = step.pending.starts if step.pending else ()
        return [
            q
            for q in self._scheduler.quantities
            if isinstance(q, TwoStepQuantity) and q.key in keys
        ]

    def _finish(self, step: _OpenStep) -> None:
        stride = step.number - self._finished.number if self._finished else 1
        self._open, self._finished = None, _FinishedStep(step.number)
        try:
            if step.captured is not None:
                with step.captured.working():
                    results = self._measure_together(step, step.captured)
                    keys = [(r.step, key) for r in results for key in r.values]
                    keys += [(step.number, q.key) for q in step.due if follows_update(q)]
                    self._finished.keys = tuple(keys)
                    self._finished.fingerprint = fingerprint(step.captured.weights)
                    self._sink.report(*results)
        finally:
            foreseen = self._scheduler.look_ahead(step.number + stride, self._meter.take())
            armed = self._agreement.decide("foreseen", foreseen) or self.awaited is not None
            self._recorder.armed = armed and not self._parameters.sharded

    def _measure_together(self, step: _OpenStep, captured: CapturedStep) -> list[Results]:
        try:
            return self._ranks.section("step", partial(self._measure, step, captured))
        except Skip as skip:
            self.awaited = None
            return [skipped(step.number, [quantity.key for quantity in step.due], skip)]

    def _measure(self, step: _OpenStep, captured: CapturedStep) -> list[Results]:
        captured.keep_weights()
        if step.interrupted:
            captured.problem = Skip("an exception interrupted one of the step's micro-batches")
        if any(weight.is_complex() for weight in captured.weights):
            captured.problem = Skip(
                "complex parameters are not supported; leave them out with `parameters=`"
            )
        if not captured.parameters:
            captured.problem = Skip("none of the tracked parameters is trainable")
        answers, ends = Answers(captured, self._engines), self._pending_quantities(step)
        along = (
            [n for q in ends for n in q.needs_along(step.pending.update)] if step.pending else []
        )
        now = [quantity for quantity in step.due if not follows_update(quantity)]
        results = [evaluate_step(answers, now, self.optimizer, along)]
        if step.pending is not None:
            results.insert(0, evaluate_pending(answers, ends, self.optimizer, step.pending))
        if step.due:
            self._log_learning_rates(step.number)
        if later := [quantity for quantity in step.due if follows_update(quantity)]:
            self.awaited = AwaitedUpdate(answers, later, self.optimizer)
        answers.rest()
        return results

    def _log_learning_rates(self, number: int) -> None:
        groups = self.optimizer.param_groups if self.optimizer else []
        logged = self._sink.log.metrics.get(number, {})
        rates = {
            f"learning_rate_{i}" if i else "learning_rate": float(group["lr"])
            for i, group in enumerate(groups)
            if group.get("lr") is not None
        }
        if rates := {name: rate for name, rate in rates.items() if name not in logged}:
            self._sink.add({"step": number, "metrics": rates})

    def _abandon(self, step: _OpenStep) -> None:
        """After an exception the user may try the step again, as on running out of memory."""
        if step.captured is not None:
            step.captured.forget()
        step.interrupted = step.blocks > 0

    def _gradients_are_cleared(self) -> bool:
        gradients = (parameter.grad for parameter in self._parameters.by_name.values())
        return not any(g is not None and g.to_dense().any() for g in gradients)

    def _enter_again(self, number: int, finished: _FinishedStep) -> None:
        if number < finished.number:
            self._sink.warn(
                "steps go back",
                f"Step {number} comes after step {finished.number}, so Cockpit measures nothing. "
                "Count steps over the whole run, not per epoch.",
            )
        elif finished.keys and finished.fingerprint is not None:
            with torch.no_grad():
                now = fingerprint(map(local_part, self._parameters.by_name.values()))
            keys, finished.keys = finished.keys, ()
            if now != finished.fingerprint:
                return
            for step, key in keys:
                if key not in WHOLE_WITHOUT_SAMPLES and not key.endswith("edges"):
                    self._sink.add({"step": step, "notes": {key: {"method": ["partial"]}}})
            self._sink.warn(
                "entered twice",
                f"Step {number} was entered again before the parameters moved, so its values cover "
                "only the first backward pass. To accumulate gradients, pass last=False for every "
                "micro-batch but the last.",
            )
