"""Measure the quantities that are due at a step, and those that follow its update."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

from torch import Tensor

from cockpit.capture.backward import Backward
from cockpit.capture.calls import Call
from cockpit.capture.step import CapturedStep, CaptureNeeds, ShardedStep
from cockpit.capture.wrappers import learning_rates
from cockpit.engines.answers import Answers, Engines
from cockpit.errors import OutOfMemory, Skip, exhaustion
from cockpit.log.vitals import rate_key
from cockpit.quantities.base import Quantity, TwoStepQuantity
from cockpit.quantities.basic import Distance
from cockpit.tracking.evaluation import (
    WHOLE_WITHOUT_SAMPLES,
    PendingUpdate,
    evaluate_pending,
    evaluate_step,
    follows_update,
    sweep,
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


# After so many steps, the log says what the budget has not afforded.
_FIRST_ACCOUNT = 8


@dataclass
class _OpenStep:
    number: int
    due: list[Quantity]
    # What the quantities of the budget's choosing may take.
    seconds: float
    # Only a step that something is measured on is captured.
    captured: CapturedStep | None = None
    # It is the same, once there is known to be memory for some of it.
    admitted: CapturedStep | None = None
    pending: PendingUpdate | None = None
    # What there is no memory for. It is None until the first backward pass.
    refusals: dict[str, OutOfMemory] | None = None


class Measurement(Listener):
    def __init__(
        self, tracker: Tracker, scheduler: Scheduler, engines: Engines, agreement: RankAgreement
    ) -> None:
        self.awaited: AwaitedUpdate | SavedUpdate | None = None
        self._footprint = tracker.footprint
        self._tracker, self._scheduler, self._engines = tracker, scheduler, engines
        self._parameters, self._recorder = tracker.parameters, tracker.recorder
        self._sink, self._agreement, self._ranks = tracker.sink, agreement, agreement.ranks
        self._updates = UpdateWatch(tracker.parameters)
        self._open: _OpenStep | None = None
        # What was logged of the last step, by step and key.
        self._measured: list[tuple[int, str]] | None = None
        self._last_number: int | None = None
        self._by_name = tracker.parameters.by_name
        self._steps, self._seconds, self._has_updated, self._is_scaled = 0, 0.0, False, False
        self._accounted_for: set[str] = set()
        self._arm_for_any_step()

    def after_call(self, call: Call, trains: bool) -> None:
        if trains:
            self._updates.after_call()

    def begin_step(self, training: TrainingStep) -> None:
        number, self._measured = training.number, None
        due = self._agreement.due(self._scheduler, number)
        keys = {*due.asked, *due.chosen}
        quantities = [q for q in self._scheduler.quantities if q.key in keys] if keys else []
        # An update is followed on the allowance of the step at which it began.
        seconds = max(due.seconds, self._seconds if self.awaited else 0.0)
        self._open, self._seconds = (step := _OpenStep(number, quantities, seconds)), due.seconds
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
            wanted = self._wanted(step)
            self._recorder.armed = wanted.replay
            step.captured = (ShardedStep if self._parameters.sharded else CapturedStep)(
                number, self._parameters, self._recorder, wanted, self._engines.planner, self._ranks
            )
        self._updates.follow(step.captured if any(map(follows_update, step.due)) else None)
        if results:
            self._report(*results)

    def before_backward(self, step: TrainingStep, backward: Backward, stack: ExitStack) -> None:
        self._is_scaled = backward.scale is not None
        self._admit(self._open, backward.roots, not step.last)
        captured = self._open and self._open.admitted
        if self._recorder.armed and not (captured and captured.wanted.replay):
            self._recorder.drop_outputs(of_losses_too=True)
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
            self._admit(step, (), False)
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
                    self._report(*results)
        finally:
            self._look_ahead(training.number + stride)

    def _look_ahead(self, number: int) -> None:
        due = self._scheduler.look_ahead(number)
        foreseen = self._agreement.decide("foreseen", any(q.wants.replay for q in due))
        if self.awaited is not None:
            followers = (q for q in self._scheduler.quantities if q.key in self.awaited.keys)
            foreseen |= any(quantity.wants.replay for quantity in followers)
        is_expected = bool(foreseen or due or self.awaited)
        follows = any(map(follows_update, self._scheduler.quantities))
        self._updates.expects_a_step = is_expected and follows
        self._recorder.deferral.is_asked |= any(quantity.wants.curvature for quantity in due)
        # A GradScaler may skip the first updates, and the optimizer has no state until then.
        is_whole = self._steps > 0 and (self._has_updated or not self._is_scaled)
        self._footprint.end_step(is_whole, is_expected)
        self._recorder.armed = foreseen and not self._parameters.sharded
        if foreseen:
            self._recorder.room = self._footprint.room_for_a_call()
        self._steps += 1
        if self._steps == _FIRST_ACCOUNT:
            self.note_postponed()

    def note_postponed(self, again: bool = False) -> None:
        """Tell the log's readers why an instrument is empty."""
        reasons = self._scheduler.postponed()
        keys = [key for key in reasons if again or key not in self._accounted_for]
        if keys and self._last_number is not None:
            self._accounted_for.update(keys)
            notes = {key: {"skipped": reasons[key], "postponed": True} for key in keys}
            self._sink.add({"step": self._last_number, "notes": notes})

    def before_update(self, step: TrainingStep, optimizer: Any, has_closure: bool) -> None:
        is_displaced = not has_closure and self._updates.before_update()
        if is_displaced and Distance.key in self._sink.log.steps.get(step.number, ()):
            self._sink.add({"step": step.number, "notes": {Distance.key: {"method": ["estimate"]}}})

    def after_update(self, step: TrainingStep, optimizer: Any) -> None:
        self._has_updated = True
        self._updates.after_update()

    def finish(self) -> None:
        """Training is over."""
        awaited, self.awaited = self.awaited, None
        if awaited is not None:
            results, pending = awaited.settle(if_moved=True)
            for key in pending.starts if pending else ():
                results.skip(key, Skip(TRAINING_ENDED, expected=True))
            self._report(results)
        self._updates.follow(None)
        self.note_postponed(again=True)

    def rewind(self, awaited: SavedUpdate | None) -> None:
        """Continue from a checkpoint, whose step may lie before the present one."""
        self._open, self._measured, self._last_number, self.awaited = None, None, None, awaited
        self._updates = UpdateWatch(self._parameters)
        self._arm_for_any_step()

    def _arm_for_any_step(self) -> None:
        """Its number is not known yet."""
        self._recorder.armed = self._scheduler.may_replay and not self._parameters.sharded
        self._recorder.room = self._footprint.room_for_a_call()

    def _report(self, *all_results: Results) -> None:
        for results in all_results:
            self._scheduler.note(results)
        self._sink.report(*all_results)

    def _wanted(self, step: _OpenStep) -> CaptureNeeds:
        quantities = *step.due, *self._pending_quantities(step)
        admitted = (q.wants for q in quantities if q.key not in (step.refusals or ()))
        return reduce(or_, admitted, CaptureNeeds())

    def _admit(self, step: _OpenStep | None, roots: Sequence[Tensor], accumulates: bool) -> None:
        """Nothing is copied before the graph has shown how much memory the step takes."""
        if self._parameters.has_changed:
            self._parameters.remember_initial(self._has_room_for_the_start)
        if step is not None and step.captured is not None and step.refusals is None:
            quantities = [*step.due, *self._pending_quantities(step)]
            step.refusals = self._footprint.refusals(quantities, roots, accumulates)
            step.captured.wanted = self._wanted(step)
            if any(quantity.key not in step.refusals for quantity in quantities):
                step.admitted = step.captured

    def _has_room_for_the_start(self, size: int) -> bool:
        keys = (q.key for q in self._scheduler.quantities if q.wants.initial_weights)
        return size <= self._scheduler.largest_copy(keys) and self._footprint.fits_on_the_host(size)

    @contextmanager
    def _limited(self, step: _OpenStep, keys: Iterable[str]) -> Iterator[None]:
        limits = self._scheduler.limits(step.number, keys, step.seconds)
        with self._footprint.restrict(limits).applied():
            yield

    def _settle_update(self, step: _OpenStep, replaced: bool) -> list[Results]:
        awaited, self.awaited = self.awaited, None
        if awaited is None or awaited.step >= step.number:
            return []
        if step.number != awaited.step + 1:
            return [skipped(awaited.step, awaited.keys, Skip(_GAP))]
        with self._limited(step, awaited.keys):
            results, pending = awaited.settle()
        self._note_failed_allocations(results)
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
        results: list[Results] = []
        try:
            self._ranks.section("step", partial(self._measure, step, captured, results))
        except Exception as error:
            self.awaited = None
            results = [skipped(step.number, [quantity.key for quantity in step.due], error)]
            self._note_failed_allocations(*results)
        return results

    def _measure(self, step: _OpenStep, captured: CapturedStep, results: list[Results]) -> None:
        results += self._leave_out(step, captured)
        if not (step.due or step.pending):
            return
        if lack := exhaustion(captured.problem):
            raise lack
        captured.keep_weights()
        if any(weight.is_complex() for weight in captured.weights):
            captured.problem = Skip(
                "complex parameters are not supported; leave them out with `parameters=`"
            )
        if not captured.parameters:
            captured.problem = Skip("none of the tracked parameters is trainable")
        answers = Answers(captured, self._engines)
        # What the user asked for comes first, since the rest has a deadline.
        measured = [r for chosen in (False, True) for r in self._evaluate(step, answers, chosen)]
        results += sorted(measured, key=lambda found: found.step)
        if step.due:
            self._log_learning_rates(step.number)
        later = [quantity for quantity in step.due if follows_update(quantity)]
        if self._note_failed_allocations(*measured):
            reason = OutOfMemory("memory ran out at this step, so nothing is kept for its update")
            results.append(skipped(step.number, [quantity.key for quantity in later], reason))
            self._updates.follow(None)
        elif later:
            self.awaited = AwaitedUpdate(answers, later, self._tracker.optimizer, self._updates)
        answers.rest()

    def _leave_out(self, step: _OpenStep, captured: CapturedStep) -> Iterator[Results]:
        """What any rank has no memory for."""
        own = {
            key: (str(lack), lack.need, lack.expected)
            for key, lack in (step.refusals or {}).items()
        }
        merged = self._ranks.merge("refusals", own, or_)
        step.refusals = {k: OutOfMemory(why, n, expected=e) for k, (why, n, e) in merged.items()}
        captured.wanted = self._wanted(step)
        if step.refusals:
            yield (now := Results(step.number))
            for quantity in (quantity for quantity in step.due if quantity.key in merged):
                now.skip(quantity.key, step.refusals[quantity.key])
            step.due = [quantity for quantity in step.due if quantity.key not in merged]
        if step.pending is not None:
            for key in step.pending.starts.keys() & merged:
                del step.pending.starts[key]
                yield skipped(step.pending.step, [key], step.refusals[key])
            step.pending = step.pending if step.pending.starts else None

    def _evaluate(self, step: _OpenStep, answers: Answers, chosen: bool) -> Iterator[Results]:
        is_budgeted, optimizer = self._scheduler.is_budgeted, self._tracker.optimizer
        due = [quantity for quantity in step.due if is_budgeted(quantity.key) == chosen]
        ends = [q for q in self._pending_quantities(step) if is_budgeted(q.key) == chosen]
        if not (due or ends):
            return
        now = [quantity for quantity in due if not follows_update(quantity)]
        with self._limited(step, (quantity.key for quantity in (*ends, *due))):
            if step.pending is not None and ends:
                if self._updates.ended_at(answers.step.weights):
                    along = [need for q in ends for need in q.needs_along(step.pending.update)]
                    sweep(answers, now, along)
                    yield evaluate_pending(answers, ends, optimizer, step.pending)
                else:
                    yield skipped(step.pending.step, [q.key for q in ends], Skip(DISPLACED))
            yield evaluate_step(answers, now, optimizer)

    def _note_failed_allocations(self, *all_results: Results) -> bool:
        errors = (item for results in all_results for item in results.errors.items())
        failed = [key for key, error in errors if isinstance(error, OutOfMemory)]
        for key in failed:
            self._footprint.note_failure(key)
        return bool(failed)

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
