"""Carry the quantities that follow an update from their step to the next."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cockpit.engines.answers import Answers
from cockpit.engines.needs import Direction
from cockpit.engines.notes import Note
from cockpit.errors import Skip
from cockpit.quantities.base import Quantity
from cockpit.tracking.evaluation import Optimizer, PendingUpdate, Start, evaluate_update
from cockpit.tracking.log_sink import Results
from cockpit.vectors import Vector

Settled = tuple[Results, PendingUpdate | None]


def skipped(step: int, keys: Sequence[str], reason: Exception) -> Results:
    results = Results(step)
    for key in keys:
        results.skip(key, reason)
    return results


class AwaitedUpdate:
    """A tracked step whose parameters have yet to move."""

    def __init__(self, answers: Answers, quantities: list[Quantity], optimizer: Optimizer) -> None:
        self._answers, self._quantities, self._optimizer = answers, quantities, optimizer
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
        update = captured.update()
        if if_moved and not any(captured.whole_norms(update.norms)):
            raise Skip("training ended before the update", expected=True)
        return evaluate_update(self._answers, self._quantities, self._optimizer, Direction(update))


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
