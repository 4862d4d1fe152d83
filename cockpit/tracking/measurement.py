"""Measure the quantities that are due at a step, and those that follow its update."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

from cockpit.capture.backward import Backward
from cockpit.capture.calls import Call
from cockpit.capture.step import CapturedStep, CaptureNeeds, ShardedStep
from cockpit.capture.wrappers import learning_rates
from cockpit.engines.answers import Answers, Engines
from cockpit.errors import Skip
from cockpit.log.vitals import rate_key
from cockpit.quantities.base import Quantity, TwoStepQuantity
from cockpit.quantities.basic import Distance
from cockpit.tracking.evaluation import (
    WHOLE_WITHOUT_SAMPLES,
    PendingUpdate,
    evaluate_pending,
    evaluate_step,
    follows_update,
)
from cockpit.tracking.log_sink import Results
from cockpit.tracking.rank_agreement import RankAgreement
from cockpit.tracking.scheduler import Scheduler
from cockpit.tracking.tracker import Listener, Tracker, TrainingStep
from cockpit.tracking.updates import DISPLACED, AwaitedUpdate, SavedUpdate, UpdateWatch, skipped

TRAINING_ENDED = "training ended before the next step"
_GAP = (
    "the update ends at the next step, which Cockpit did not see; number the steps 0, 1, 2, ... "
    "and enter `with cockpit(step):` for each"
)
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


class Measurement(Listener):
    def __init__(
        self, tracker: Tracker, scheduler: Scheduler, engines: Engines, agreement: RankAgreement
    ) -> None:
        self.awaited: AwaitedUpdate | SavedUpdate | None = None
        self._tracker, self._scheduler, self._engines = tracker, scheduler, engines
        self._parameters, self._recorder = tracker.parameters, tracker.recorder
        self._sink, self._agreement, self._ranks = tracker.sink, agreement, agreement.ranks
        self._updates = UpdateWatch(tracker.parameters)
        self._open: _OpenStep | None = None
        # What was logged of the last step, by step and key.
        self._measured: list[tuple[int, str]] | None = None
        self._last_number: int | None = None
        self._by_name = tracker.parameters.by_name
        self._recorder.armed = not tracker.parameters.sharded

    def after_call(self, call: Call, trains: bool) -> None:
        if trains:
            self._updates.after_call()

    def begin_step(self, training: TrainingStep) -> None:
        number, self._measured = training.number, None
        self._open = step = _OpenStep(number, self._agreement.due(self._scheduler, number))
        self._agreement.share_origin()
        before, now = self._by_name, self._parameters.by_name
        replaced = now is not before and any(before.get(n, p) is not p for n, p in now.items())
        self._by_name = now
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
                number, self._parameters, self._recorder, wanted, self._engines.planner, self._ranks
            )
        self._updates.follow(step.captured if any(map(follows_update, step.due)) else None)
        if results:
            self._sink.report(*results)

    def before_backward(self, step: TrainingStep, backward: Backward, stack: ExitStack) -> None:
        captured = self._open and self._open.captured
        if step.has_ended and self._measured is not None and step.role != "repeats":
            self._entered_again(step, self._measured)
        elif captured and step.role != "repeats":
            if step.role == "replaces" and step.passes:
                captured.forget()
            captured.applied = step.applied if step.passes else set()
            captured.has_its_loss &= backward.starts_at_a_loss
            stack.enter_context(captured.backward(step.info, step.last, backward))

    def after_block(self, step: TrainingStep, failed: bool) -> None:
        if failed and self._open is not None and self._open.captured is not None:
            self._open.captured.forget()

    def end_step(self, training: TrainingStep) -> None:
        step, self._open = self._open, None
        stride = 1 if self._last_number is None else training.number - self._last_number
        self._last_number = training.number
        try:
            if step is not None and (captured := step.captured) is not None:
                if training.interrupted:
                    captured.problem = Skip(
                        "an exception interrupted one of the step's micro-batches"
                    )
                with captured.working():
                    results = self._measure_together(step, captured)
                    keys = [(r.step, key) for r in results for key in r.values]
                    keys += [(step.number, q.key) for q in step.due if follows_update(q)]
                    self._measured = keys
                    self._sink.report(*results)
        finally:
            foreseen = self._scheduler.look_ahead(
                training.number + stride, self._engines.meter.take()
            )
            armed = self._agreement.decide("foreseen", foreseen) or self.awaited is not None
            self._recorder.armed = armed and not self._parameters.sharded
            self._updates.expects_a_step = armed or self._scheduler.is_due_next

    def before_update(self, step: TrainingStep, optimizer: Any, has_closure: bool) -> None:
        is_displaced = not has_closure and self._updates.before_update()
        if is_displaced and Distance.key in self._sink.log.steps.get(step.number, ()):
            self._sink.add({"step": step.number, "notes": {Distance.key: {"method": ["estimate"]}}})

    def after_update(self, step: TrainingStep, optimizer: Any) -> None:
        self._updates.after_update()

    def finish(self) -> None:
        """Training is over."""
        awaited, self.awaited = self.awaited, None
        if awaited is not None:
            results, pending = awaited.settle(if_moved=True)
            for key in pending.starts if pending else ():
                results.skip(key, Skip(TRAINING_ENDED, expected=True))
            self._sink.report(results)
        self._updates.follow(None)

    def rewind(self, awaited: SavedUpdate | None) -> None:
        """Continue from a checkpoint, whose step may lie before the present one."""
        self._open, self._measured, self._last_number, self.awaited = None, None, None, awaited
        self._updates = UpdateWatch(self._parameters)
        self._recorder.armed = not self._parameters.sharded

    def _settle_update(self, step: _OpenStep, replaced: bool) -> list[Results]:
        awaited, self.awaited = self.awaited, None
        if awaited is None or awaited.step >= step.number:
            return []
        if step.number != awaited.step + 1:
            return [skipped(awaited.step, awaited.keys, Skip(_GAP))]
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

    def _measure_together(self, step: _OpenStep, captured: CapturedStep) -> list[Results]:
        try:
            return self._ranks.section("step", partial(self._measure, step, captured))
        except Skip as skip:
            self.awaited = None
            return [skipped(step.number, [quantity.key for quantity in step.due], skip)]

    def _measure(self, step: _OpenStep, captured: CapturedStep) -> list[Results]:
        captured.keep_weights()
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
        results = [evaluate_step(answers, now, self._tracker.optimizer, along)]
        if step.pending is not None:
            if self._updates.ended_at(captured.weights):
                results.insert(
                    0, evaluate_pending(answers, ends, self._tracker.optimizer, step.pending)
                )
            else:
                results.append(
                    skipped(step.pending.step, list(step.pending.starts), Skip(DISPLACED))
                )
        if step.due:
            self._log_learning_rates(step.number)
        if later := [quantity for quantity in step.due if follows_update(quantity)]:
            self.awaited = AwaitedUpdate(answers, later, self._tracker.optimizer, self._updates)
        answers.rest()
        return results

    def _log_learning_rates(self, number: int) -> None:
        logged = self._sink.log.metrics.get(number, {})
        rates = {
            rate_key(i): rate for i, rate in enumerate(learning_rates(self._tracker.optimizer))
        }
        if new := {
            k: float(rate) for k, rate in rates.items() if rate is not None and k not in logged
        }:
            self._sink.add({"step": number, "metrics": new})

    def _entered_again(self, step: TrainingStep, measured: list[tuple[int, str]]) -> None:
        self._measured = None
        for number, key in measured:
            if key not in WHOLE_WITHOUT_SAMPLES and not key.endswith("edges"):
                self._sink.add({"step": number, "notes": {key: {"method": ["partial"]}}})
        advice = (
            "Give each model that has a loss of its own a Cockpit, and each update a number."
            if step.applied
            else "To accumulate gradients, pass last=False for every micro-batch but the last."
        )
        self._sink.warn(
            "entered twice",
            f"Step {step.number} was entered again, and its quantities cover only the first "
            f"backward pass. {advice}",
        )
