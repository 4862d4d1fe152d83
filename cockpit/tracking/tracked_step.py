"""The work that is due at one step, done within its limits of time and memory."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import or_

from torch import Tensor

from cockpit.capture.step import CapturedStep, CaptureNeeds
from cockpit.engines.answers import Answers, Engines
from cockpit.errors import OutOfMemory, OutOfTime, Skip, exhaustion
from cockpit.quantities.base import Quantity, TwoStepQuantity
from cockpit.tracking.evaluation import (
    Optimizers,
    PendingUpdate,
    evaluate_pending,
    evaluate_step,
    follows_update,
    sweep,
)
from cockpit.tracking.footprint import Footprint
from cockpit.tracking.log_sink import Results
from cockpit.tracking.scheduler import Scheduler
from cockpit.tracking.updates import DISPLACED, AwaitedUpdate, UpdateWatch, skipped


class TrackedStep:
    """One step, from its first block to its end.

    Args:
        seconds: What the quantities of the budget's choosing may take.

    Attributes:
        captured: Only a step that something is measured on has it.
        pending: The update that ends at this step.
        awaited: The one that begins at it, once it has been measured.
    """

    def __init__(
        self,
        number: int,
        due: list[Quantity],
        seconds: float,
        scheduler: Scheduler,
        footprint: Footprint,
    ) -> None:
        self.number, self.due, self._seconds = number, due, seconds
        self.captured: CapturedStep | None = None
        self.pending: PendingUpdate | None = None
        self.awaited: AwaitedUpdate | None = None
        self._scheduler, self._footprint = scheduler, footprint
        self._refusals: dict[str, OutOfMemory] | None = None

    @property
    def wanted(self) -> CaptureNeeds:
        return reduce(or_, (quantity.wants for quantity in self._admitted), CaptureNeeds())

    @property
    def _ends(self) -> list[TwoStepQuantity]:
        keys = self.pending.starts if self.pending else ()
        quantities = self._scheduler.quantities
        return [q for q in quantities if isinstance(q, TwoStepQuantity) and q.key in keys]

    @property
    def _admitted(self) -> list[Quantity]:
        return [q for q in (*self.due, *self._ends) if q.key not in (self._refusals or ())]

    def admit(self, roots: Sequence[Tensor], accumulates: bool) -> CapturedStep | None:
        """What captures a backward pass, if there is memory for anything. Nothing is copied
        before the step's first graph has shown how much that takes."""
        if self.captured is not None and self._refusals is None and self._admitted:
            self._refusals = self._footprint.refusals(self._admitted, roots, accumulates)
            self.captured.wanted = self.wanted
        return self.captured if self.captured is not None and self._admitted else None

    @contextmanager
    def limited(self, keys: Iterable[str]) -> Iterator[None]:
        limits = self._scheduler.limits(self.number, keys, self._seconds)
        with self._footprint.restrict(limits).applied():
            yield

    def measure(
        self, engines: Engines, optimizers: Optimizers, watch: UpdateWatch
    ) -> list[Results]:
        captured = self.captured
        assert captured is not None
        results = list(self._leave_out(captured))
        if not (self.due or self.pending):
            return results
        if lack := exhaustion(captured.problem):
            raise lack
        captured.keep_weights()
        watch.expect_weights(captured.weights)
        if any(weight.is_complex() for weight in captured.weights):
            captured.problem = Skip(
                "complex parameters are not supported; leave them out with `parameters=`"
            )
        if not captured.parameters:
            captured.problem = Skip("none of the tracked parameters is trainable")
        answers, measured = Answers(captured, engines), list[Results]()
        # What the user asked for comes first, since the rest has a deadline.
        for is_chosen in (False, True):
            measured += self._evaluate(answers, is_chosen, optimizers, watch)
        later = [quantity for quantity in self.due if follows_update(quantity)]
        if self._footprint.note_failures(*(found.errors for found in measured)):
            reason = OutOfMemory("memory ran out at this step, so nothing is kept for its update")
            measured.append(skipped(self.number, [quantity.key for quantity in later], reason))
            watch.follow(None)
        elif later := self._in_time(later, measured):
            self.awaited = AwaitedUpdate(answers, later, optimizers, watch)
        answers.rest()
        return sorted([*results, *measured], key=lambda found: found.step)

    def _in_time(self, later: list[Quantity], measured: list[Results]) -> list[Quantity]:
        """Where the samples took too long at the step, they would again at its update."""
        errors = (error for results in measured for error in results.errors.values())
        late = next((error for error in errors if isinstance(error, OutOfTime)), None)
        assert self.captured is not None
        if not self.captured.ranks.merge("late", late is not None, or_):
            return later
        lost = [q.key for q in later if q.wants.replay and self._scheduler.is_budgeted(q.key)]
        measured.append(skipped(self.number, lost, late or OutOfTime(0.0)))
        return [quantity for quantity in later if quantity.key not in lost]

    def _leave_out(self, captured: CapturedStep) -> Iterator[Results]:
        """What any rank has no memory for."""
        self.admit((), False)
        own = {key: (str(e), e.need, e.expected) for key, e in (self._refusals or {}).items()}
        merged = captured.ranks.merge("refusals", own, or_)
        self._refusals = {k: OutOfMemory(why, n, expected=e) for k, (why, n, e) in merged.items()}
        captured.wanted, now = self.wanted, Results(self.number)
        for quantity in (quantity for quantity in self.due if quantity.key in merged):
            now.skip(quantity.key, self._refusals[quantity.key])
        self.due = [quantity for quantity in self.due if quantity.key not in merged]
        yield now
        if self.pending is not None:
            for key in self.pending.starts.keys() & merged:
                del self.pending.starts[key]
                yield skipped(self.pending.step, [key], self._refusals[key])
            self.pending = self.pending if self.pending.starts else None

    def _evaluate(
        self, answers: Answers, is_chosen: bool, optimizers: Optimizers, watch: UpdateWatch
    ) -> Iterator[Results]:
        due = [q for q in self.due if self._scheduler.is_budgeted(q.key) == is_chosen]
        ends = [q for q in self._ends if self._scheduler.is_budgeted(q.key) == is_chosen]
        if not (due or ends):
            return
        now = [quantity for quantity in due if not follows_update(quantity)]
        with self.limited(quantity.key for quantity in (*ends, *due)):
            if self.pending is not None and ends:
                if watch.ended_at(answers.step.weights):
                    update = self.pending.update
                    sweep(answers, now, [need for q in ends for need in q.needs_along(update)])
                    yield evaluate_pending(answers, ends, optimizers, self.pending)
                else:
                    yield skipped(self.pending.step, [q.key for q in ends], Skip(DISPLACED))
            yield evaluate_step(answers, now, optimizers)
