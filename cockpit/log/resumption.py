"""What going back to an earlier step costs a log, and what of that must not be lost."""

from collections.abc import Iterator
from typing import Any

from cockpit.log.contents import Log
from cockpit.log.records import Record

# So much of a log is ordinary work since the last checkpoint, which the run is about to repeat.
_FEW_STEPS, _SMALL_SHARE = 100, 0.1


class Resumption:
    """From the moment that a log is continued or rewound, to the end of the next step.

    Attributes:
        has_state: Whether the run goes on from a checkpoint of Cockpit's state.
        logged: The records since that moment, until the step begins and tells where it goes on.
    """

    def __init__(self, log: Log, has_state: bool) -> None:
        self.has_state = has_state
        self.logged: list[Record] = []
        self._log, self._step = log, 0
        trained = set(log.steps).union(*(series.steps for series in log.vitals.values()))
        self._trained = range(min(trained), max(trained) + 1) if trained else range(0)
        self._ahead: list[Record] = []

    def abandons(self, step: int) -> bool:
        """Whether going on at `step` voids more than what an interruption costs."""
        voided = len(range(max(step, self._trained.start), self._trained.stop))
        return voided > max(self.has_state * _FEW_STEPS, _SMALL_SHARE * len(self._trained))

    def begin(self, step: int) -> list[Record]:
        """Call it before voiding. Returns the new records that are voided with the old ones."""
        self._step = step
        if self.has_state or step > self._trained.start:  # Else these are other weights.
            self._ahead = self._log.logged_ahead_of(step)
        return [record for record in self.logged if record["step"] >= step]

    def not_logged_again(self) -> Iterator[Record]:
        """What described the weights that the run went on from, such as their validation."""
        told = [_subject(event) for event in self._log.events if event["step"] == self._step]
        known = set(self._log.metrics.get(self._step, ()))
        for record in self._ahead:
            metrics = {k: v for k, v in record.get("metrics", {}).items() if k not in known}
            if metrics:
                yield {**record, "metrics": metrics}
            elif "event" in record and _subject(record) not in told:
                yield record


def _subject(event: Record) -> list[Any]:
    return [event["event"], *map(event.get("data", {}).get, ("phase", "loader", "source"))]
