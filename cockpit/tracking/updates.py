"""Carry the quantities that follow an update from their step to the next."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from cockpit.capture.parameters import TrackedParameters, local_part
from cockpit.capture.precision import Fingerprint
from cockpit.capture.step import CapturedStep
from cockpit.engines.answers import Answers
from cockpit.engines.needs import Direction
from cockpit.engines.notes import Note
from cockpit.errors import Skip
from cockpit.quantities.base import Quantity, TwoStepQuantity
from cockpit.tracking.evaluation import Optimizers, PendingUpdate, Start, evaluate_update
from cockpit.tracking.log_sink import Results
from cockpit.vectors import Vector

Settled = tuple[Results, PendingUpdate | None]


def skipped(step: int, keys: Sequence[str], reason: Exception) -> Results:
    results = Results(step)
    for key in keys:
        results.skip(key, reason)
    return results


DISPLACED = (
    "the gradient was taken at other weights than an end of the update, as in SAM's second pass; "
    "put the block around the first"
)


class UpdateWatch:
    """Find the weights at which an update starts and ends.

    Mostly they are those of two backward passes. But a loop may move the weights for a pass and
    then back, as SAM and weight noise do, and that is no part of the update.

    Attributes:
        expects_a_step: The coming step will be measured.
        is_displaced: The step's backward pass was at such weights.
    """

    def __init__(self, parameters: TrackedParameters) -> None:
        self.expects_a_step, self.is_displaced = True, False
        self._parameters, self._known = parameters, list(map(id, parameters.by_name.values()))
        self._step: CapturedStep | None = None
        self._start: Vector | None = None
        self._update: Vector | None = None
        self._copy: Any = None
        self._has_stepped = self._is_lost = False
        # Fingerprints: after the last update, and at the first forward pass after that.
        self._resting_before = self._origin = self._next_origin = None
        self._resting = self._fingerprint()
        self._awaits_a_call = True

    def follow(self, step: CapturedStep | None) -> None:
        """At the start of each step."""
        self._step, self._start, self._update = step, None, None
        self._resting_before, self._resting = self._resting, None
        self._origin, self._next_origin = self._next_origin, None
        if (now := list(map(id, self._parameters.by_name.values()))) != self._known:
            self._known, self._origin, self._resting_before = now, None, None  # of other tensors
        self.is_displaced = self._has_stepped = self._awaits_a_call = False

    def after_call(self) -> None:
        if self._awaits_a_call:
            self._awaits_a_call, self._next_origin = False, self._fingerprint()
            if self._has_stepped and self._update is None:
                self._freeze()

    def expect_weights(self, weights: Vector) -> None:
        """On an accelerator, their fingerprint then takes no wait of its own."""
        if not all(weight.is_cpu for weight in weights):
            self._of_copy(weights)

    def before_update(self) -> bool:
        """Returns whether it turns out now that the step was displaced."""
        step = self._step
        if step is not None and step.weights and not self._has_stepped and self._start is None:
            at_backward = self._of_copy(step.weights)
            # Decay by hand moves them too, but it starts from where the last update ended.
            is_at_rest = at_backward.matches(self._resting_before)
            if not (is_at_rest or at_backward.matches(self._fingerprint())):
                self._start = step.weights.like(local_part(p).clone() for p in step.parameters)
                self.is_displaced = True
                return True
        return False

    def after_update(self) -> None:
        if self._step is not None and self._step.weights:
            self._has_stepped, self._update = True, None
            if self.is_displaced:
                self._freeze()
        self._awaits_a_call = self.expects_a_step or self._has_stepped
        self._resting = self._fingerprint() if self._awaits_a_call else None

    def update(self) -> Vector:
        """As it stands now. The step's weights become those at its start."""
        step = self._step
        assert step is not None
        # Without an optimizer to show where a step begins, the first step speaks for all.
        self._is_lost = not self.is_displaced and (
            not self.ended_at(step.weights) or (self._is_lost and not self._has_stepped)
        )
        if self._is_lost:
            raise Skip(
                "the weights move between the forward passes of a step, and no torch optimizer "
                "shows where the update starts; put the block around the first pass"
            )
        if self._start is not None:
            step.weights, step.problem = self._start, Skip(DISPLACED)
        return step.moved(step.weights) if self._update is None else self._update

    def ended_at(self, weights: Vector) -> bool:
        """Whether the last update led to these."""
        return self._origin is None or self._of_copy(weights).matches(self._origin)

    def _freeze(self) -> None:
        assert self._step is not None
        # A parameter may have another shape.
        with suppress(RuntimeError), self._step.working(reads=False):
            self._update = self._step.moved(self._start or self._step.weights)

    def _of_copy(self, weights: Vector) -> Fingerprint:
        """A step's weights are asked for several times, and never change."""
        if not (weights and self._copy and self._copy[0]() is weights[0]):
            self._copy = weights and (weakref.ref(weights[0]), Fingerprint(weights))
        return self._copy[1] if self._copy else Fingerprint(())

    def _fingerprint(self) -> Any:
        return Fingerprint(self._parameters.by_name.values())


class AwaitedUpdate:
    """A tracked step whose parameters have yet to move."""

    def __init__(
        self,
        answers: Answers,
        quantities: list[Quantity],
        optimizers: Optimizers,
        watch: UpdateWatch,
    ) -> None:
        self._watch = watch
        self._answers, self._quantities, self._optimizers = answers, quantities, optimizers
        self.step, self.keys = answers.step.number, [quantity.key for quantity in quantities]
        self._rank_count = answers.ranks.size

    def settle(self, *, if_moved: bool = False) -> Settled:
        """Measure the update as it stands now. With `if_moved`, none yet is no update of zero."""
        try:
            with self._answers.step.working():
                return self._answers.ranks.section("update", partial(self._evaluate, if_moved))
        except Exception as error:
            return skipped(self.step, self.keys, error), None
        finally:
            self._answers.rest()

    def state_dict(self) -> dict[str, Any]:
        with self._answers.ranks.silent("a checkpoint holds no value that takes all ranks"):
            return _as_state(*self.settle(if_moved=True))

    def _evaluate(self, if_moved: bool) -> Settled:
        captured = self._answers.step
        if captured.ranks.size != self._rank_count:
            raise Skip("the other ranks are out of reach")
        update = self._watch.update()
        update.expect_norms()
        captured.weights.expect_norms()
        if if_moved and not any(update.norms):
            raise Skip("training ended before the update", expected=True)
        displaced = self._watch.is_displaced
        refused = [q for q in self._quantities if displaced and isinstance(q, TwoStepQuantity)]
        possible = [quantity for quantity in self._quantities if quantity not in refused]
        results, pending = evaluate_update(
            self._answers, possible, self._optimizers, Direction(update)
        )
        for quantity in refused:
            results.skip(quantity.key, Skip(DISPLACED))
        return results, pending


class SavedUpdate:
    """An update that was measured for a checkpoint."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state
        self.step: int = state["step"]
        self.keys: list[str] = [*state["values"], *state["starts"]]

    def settle(self, *, if_moved: bool = False) -> Settled:
        state = self._state
        starts = {
            key: Start(measured, Note(frozenset(methods), stderr))
            for key, (measured, methods, stderr) in state["starts"].items()
        }
        pending = PendingUpdate(
            self.step, state["names"], Direction(Vector(state["update"])), starts
        )
        return Results(self.step, state["values"], state["notes"]), pending if starts else None

    def state_dict(self) -> dict[str, Any]:
        return self._state


def _as_state(results: Results, pending: PendingUpdate | None) -> dict[str, Any]:
    starts = pending.starts if pending else {}
    return {
        "step": results.step,
        "values": results.values,
        "notes": results.notes,
        "names": pending.names if pending else [],
        "update": list(pending.update.vector) if pending else [],
        "starts": {
            k: [s.measured, sorted(s.note.methods), s.note.stderr] for k, s in starts.items()
        },
    }
