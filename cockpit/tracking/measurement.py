"""Measure the quantities that are due at a step, and those that follow its update."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from cockpit.capture.backward import Backward
from cockpit.capture.calls import Call
from cockpit.capture.sharded_step import ShardedStep
from cockpit.capture.step import CapturedStep
from cockpit.capture.wrappers import learning_rates
from cockpit.engines.answers import Engines
from cockpit.errors import OutOfMemory, Skip
from cockpit.internals import Feature, lack_of
from cockpit.log.vitals import rate_key
from cockpit.memory import trim
from cockpit.quantities.basic import Distance
from cockpit.tracking.evaluation import (
    WHOLE_WITHOUT_SAMPLES,
    follows_update,
)
from cockpit.tracking.log_sink import Results
from cockpit.tracking.rank_agreement import RankAgreement
from cockpit.tracking.relevance import Relevance
from cockpit.tracking.scheduler import Scheduler
from cockpit.tracking.tracked_step import TrackedStep
from cockpit.tracking.tracker import Listener, Tracker, TrainingStep
from cockpit.tracking.updates import AwaitedUpdate, SavedUpdate, UpdateWatch, skipped

TRAINING_ENDED = "training ended before the next step"
_GAP = (
    "the update ends at the next step, which Cockpit did not see; number the steps 0, 1, 2, ... "
    "and enter `with cockpit(step):` for each"
)
_UNSEEN = "the model was found only at this step's backward pass"
_UNFORESEEN = "the step's number was not foreseen, so not all of its many calls were recorded"
# After so many steps, the log says what the budget has had no time for.
_FIRST_ACCOUNT = 8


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
        self._relevance = Relevance(scheduler.quantities, scheduler.idle)
        self._open: TrackedStep | None = None
        # What was logged of the last step, by step and key.
        self._measured: list[tuple[int, str]] | None = None
        self._last_number: int | None = None
        self._by_name = tracker.parameters.by_name
        self._steps, self._seconds, self._has_updated, self._is_scaled = 0, 0.0, False, False
        self._accounted_for: set[str] = set()
        tracker.affords = scheduler.affords
        self._arm_for_any_step()

    def before_call(self, call: Call, trains: bool) -> None:
        # One rank alone cannot let go of an update that all measure.
        if self._footprint.outgrows(call, trains) and self._ranks.link is None:
            awaited, self.awaited = self.awaited, None
            if awaited is not None:
                reason = "a larger batch came next, which may need the memory that it took"
                self._updates.follow(None)
                self._report(
                    skipped(awaited.step, awaited.keys, OutOfMemory(reason, expected=True))
                )
            del awaited
            trim()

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
        step = TrackedStep(number, quantities, seconds, self._scheduler, self._footprint)
        self._open, self._seconds = step, due.seconds
        self._agreement.share_origin()
        before, now = self._by_name, self._parameters.by_name
        replaced = now is not before and any(before.get(n, p) is not p for n, p in now.items())
        self._by_name = now
        self._agreement.compare_replicas(number, tracked=bool(step.due))
        results = self._settle_update(step, replaced)
        if self._recorder.is_late:
            # No skip is noted for what may turn out to have nothing to measure.
            step.due = [q for q in step.due if q.key not in self._relevance.undecided]
        if (lack := lack_of(Feature.REPLAYS)) or self._recorder.is_late or self._recorder.has_gaps:
            reason = _UNSEEN if self._recorder.is_late else _UNFORESEEN
            unseen = [quantity.key for quantity in step.due if quantity.wants.replay]
            results.append(skipped(number, unseen, lack or Skip(reason, expected=True)))
            step.due = [quantity for quantity in step.due if not quantity.wants.replay]
            step.pending, self._recorder.is_late = None, False
        self._recorder.armed = False
        if step.due or step.pending:
            wanted = step.wanted
            self._recorder.armed = wanted.replay
            step.captured = (ShardedStep if self._parameters.sharded else CapturedStep)(
                number, self._parameters, self._recorder, wanted, self._engines.planner, self._ranks
            )
        self._updates.follow(step.captured if any(map(follows_update, step.due)) else None)
        if results:
            self._report(*results)

    def before_backward(self, step: TrainingStep, backward: Backward, stack: ExitStack) -> None:
        self._is_scaled = backward.scale is not None
        self._remember_the_start()
        self._relevance.review(backward.roots, self._parameters.by_name)
        if self._open is not None and not step.passes:
            self._open.due = [q for q in self._open.due if q.key not in self._scheduler.idle]
        captured = self._open and self._open.admit(backward.roots, not step.last)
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
            self._remember_the_start()
            if step is not None and (captured := step.captured) is not None:
                if training.interrupted:
                    captured.problem = Skip(
                        "an exception interrupted one of the step's micro-batches"
                    )
                with captured.working():
                    results = self._measure_together(step)
                    keys = [(r.step, key) for r in results for key in r.values]
                    keys += [(step.number, q.key) for q in step.due if follows_update(q)]
                    self._measured = keys
                    self._report(*results)
        finally:
            self._look_ahead(training.number + stride)

    def _look_ahead(self, number: int) -> None:
        due = self._scheduler.look_ahead(number, self._footprint.graph.operations)
        self._tracker.is_overdrawn = self._scheduler.is_overdrawn
        self._tracker.is_in_debt = self._scheduler.is_in_debt
        foreseen = self._agreement.foresee(any(q.wants.replay for q in due))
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
        self._recorder.armed = foreseen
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
        self._recorder.armed = self._scheduler.may_replay
        self._recorder.room = self._footprint.room_for_a_call()

    def _report(self, *all_results: Results) -> None:
        for results in all_results:
            self._scheduler.note(results)
        self._sink.report(*all_results)

    def _remember_the_start(self) -> None:
        if self._parameters.has_changed:
            self._parameters.remember_initial(self._has_room_for_the_start)

    def _has_room_for_the_start(self, size: int) -> bool:
        keys = (q.key for q in self._scheduler.quantities if q.wants.initial_weights)
        return size <= self._scheduler.largest_copy(keys) and self._footprint.may_stay_on_the_host(
            size
        )

    def _settle_update(self, step: TrackedStep, replaced: bool) -> list[Results]:
        awaited, self.awaited = self.awaited, None
        if awaited is None or awaited.step >= step.number:
            return []
        if step.number != awaited.step + 1:
            return [skipped(awaited.step, awaited.keys, Skip(_GAP))]
        with step.limited(awaited.keys):
            results, pending = awaited.settle()
        self._footprint.note_failures(results.errors)
        if pending is not None and (replaced or pending.names != list(self._parameters.by_name)):
            for key in pending.starts:
                results.skip(key, Skip("the tracked parameters changed", expected=True))
        else:
            step.pending = pending and pending.beside(self._parameters.by_name.values())
        return [results]

    def _measure_together(self, step: TrackedStep) -> list[Results]:
        work = partial(step.measure, self._engines, self._tracker.optimizers, self._updates)
        try:
            results = self._ranks.section("step", work)
        except Exception as error:
            failed = skipped(step.number, [quantity.key for quantity in step.due], error)
            self._footprint.note_failures(failed.errors)
            return [failed]
        self.awaited = step.awaited
        if step.due:
            self._log_learning_rates(step.number)
        return results

    def _log_learning_rates(self, number: int) -> None:
        logged = self._sink.log.metrics.get(number, {})
        rates = {
            rate_key(i): rate for i, rate in enumerate(learning_rates(*self._tracker.optimizers))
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
        if not self._tracker.is_guided:
            return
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
