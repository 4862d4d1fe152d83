"""Each rank observes its own batches. This brings what they find to rank 0's log."""

from collections.abc import Iterator
from typing import Any

from cockpit.diagnosis.rules.ranks import faults_in_the_data
from cockpit.log import Log
from cockpit.tracking.mail import Mail


def _suspicion(record: dict[str, Any]) -> int:
    """Averaging carries a NaN into every rank's gradient, but not into its loss or its passes."""
    return 2 if record["what"] == "loss" else record["kind"] == "backward"


class OtherRanks:
    def __init__(self, log: Log, mail: Mail) -> None:
        self._log, self._mail, self._size = log, mail, mail.ranks.size
        self._codes: list[str] = []
        self._next_look, self._has_met_nan = 0, False
        self._faults: dict[int, list[dict[str, Any]]] = {}

    def note_nan(self, step: int, record: dict[str, Any]) -> None:
        self._mail.post("nan", (step, record))

    def look_at_the_data(self, steps: int) -> None:
        """After an inspection. It reads the whole log, and so ever more rarely."""
        if steps >= self._next_look:
            self._next_look, found = steps + steps // 8, faults_in_the_data(self._log)
            if (codes := [finding.code for finding in found]) != self._codes:
                self._codes = codes
                self._mail.post("faults", [finding.as_dict() for finding in found])

    def hear(self, step: int) -> Iterator[tuple[int, dict[str, Any]]]:
        """Observations, each with its step."""
        if faults := dict(self._mail.collect("faults")):
            self._faults |= faults
            listed = [f | {"rank": r} for r, some in sorted(self._faults.items()) for f in some]
            yield step, {"faults_of_ranks": {"world_size": self._size, "findings": listed}}
        nans = dict(self._mail.collect("nan"))
        if nans and not self._has_met_nan:
            self._has_met_nan, most = True, max(_suspicion(record) for _, record in nans.values())
            guilty = [rank for rank, (_, record) in nans.items() if _suspicion(record) == most]
            if most and len(guilty) < self._size:
                at, record = nans[guilty[0]]
                yield at, {"non_finite": record | {"ranks": guilty}}
