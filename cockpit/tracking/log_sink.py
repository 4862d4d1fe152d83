"""Pass results to the log, its file and the sinks, and tell the user once what was skipped."""

import os
import warnings
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from cockpit.errors import (
    CockpitWarning,
    Inapplicable,
    OutOfMemory,
    OutOfTime,
    Skip,
    exhaustion,
    reason_of,
    without_frames,
)
from cockpit.log import Log, LogWriter, header, log_path
from cockpit.log.resumption import Resumption
from cockpit.sinks import Sinks


@dataclass
class Results:
    """What some quantities gave for one step."""

    step: int
    values: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, dict[str, Any]] = field(default_factory=dict)
    # By the quantity's key, which its values need not have.
    measured: set[str] = field(default_factory=set)
    errors: dict[str, Exception] = field(default_factory=dict)

    def skip(self, key: str, error: Exception) -> None:
        if (lack := exhaustion(error)) is not None:
            without_frames(error)  # They hold what has to be freed.
        self.errors[key] = error = lack or error
        postponed = {"postponed": True} if isinstance(error, OutOfTime) else {}
        if not isinstance(error, Inapplicable):
            self.notes[key] = {"skipped": reason_of(error), **postponed}

    @property
    def failures(self) -> dict[str, Exception]:
        """The skips that the user should hear of."""
        errors = self.errors.items()
        return {key: e for key, e in errors if not (isinstance(e, Skip) and e.expected)}


class LogSink:
    def __init__(
        self,
        logpath: str | os.PathLike[str] | None,
        parameters: list[dict[str, Any]],
        resume: bool,
        strict: bool,
        sinks: Sinks,
        quiet: bool,
    ) -> None:
        first_record = header(parameters)
        path = None if logpath is None else log_path(logpath)
        self._writer = None if path is None else LogWriter(path, first_record, resume)
        earlier = self._writer.earlier if self._writer else None
        self.log = earlier or Log(self._writer.path if self._writer else None)
        if earlier is None:
            self.log.add(first_record)
        self.resumed = earlier is not None
        self._resumption = Resumption(self.log, has_state=False) if self.resumed else None
        # What the last resume voided and has to come back, unless its step logs that again.
        self._carried: Resumption | None = None
        self._step, self._parameters = -1, parameters
        self._strict, self._quiet, self._sinks = strict, quiet, sinks
        self._has_vitals = False
        self._warned: set[str] = set()
        sinks.open(self.log)

    def begin(self, step: int) -> None:
        self._restore_carried()
        self._step = step
        if self._resumption is not None:
            resumption, self._resumption = self._resumption, None
            if self._writer is not None and resumption.abandons(step):
                self._writer.keep_marked()
            logged = resumption.begin(step)
            self.add({"step": step, "resume": True})
            self.set_parameters(step, self._parameters)
            for record in logged:
                self.add(record)
            self._carried = resumption

    def _restore_carried(self) -> None:
        carried, self._carried = self._carried, None
        for record in carried.not_logged_again() if carried else ():
            self.add(record)

    def set_parameters(self, step: int, parameters: list[dict[str, Any]]) -> None:
        self._parameters = parameters
        if parameters != self.log.meta["parameters"]:
            self.add({"step": step, "parameters": parameters})

    def rewind(self) -> None:
        """The next step continues from a checkpoint."""
        self._restore_carried()
        self._step = -1
        if self._resumption is not None:
            self._resumption.has_state = True
        elif self.log.steps or self.log.metrics or self._has_vitals:
            self._resumption = Resumption(self.log, has_state=True)
            if self._writer is not None:
                self._writer.mark()

    def add(self, record: dict[str, Any]) -> None:
        if record["step"] > self._step and ("metrics" in record or "event" in record):
            record = {**record, "ahead": True}
        if self._writer is not None:
            self._writer.append(record)
            if nan_case := record.get("observations", {}).get("non_finite", {}).get("file"):
                self._writer.keep_beside(nan_case)
        self.log.add(record)
        self._has_vitals |= "vitals" in record
        self._sinks.write(record)
        if self._resumption is not None:
            self._resumption.logged.append(record)

    def report(self, *all_results: Results) -> None:
        """Log everything first, since warning of a failure may raise."""
        failures: dict[str, Exception] = {}
        for results in all_results:
            parts = {"values": results.values, "notes": results.notes}
            if parts := {name: part for name, part in parts.items() if part}:
                self.add({"step": results.step, **parts})
            failures |= results.failures
        if failures and self._strict:
            raise next(iter(failures.values()))
        if lacking := {key: e for key, e in failures.items() if isinstance(e, OutOfMemory)}:
            largest = max(reversed(lacking), key=lambda key: lacking[key].need)
            self.warn(
                "memory",
                f"Cockpit leaves out {', '.join(lacking)}, so that the job keeps its memory. "
                f"As for {largest}, {lacking[largest]}",
            )
        keys_by_reason = defaultdict(list)
        for key, error in failures.items():
            if key not in lacking:
                keys_by_reason[reason_of(without_frames(error))].append(key)
        for reason, keys in keys_by_reason.items():
            # The digits in a reason, such as shapes, may differ at every step.
            topic = "".join(character for character in reason if not character.isdigit())
            self.warn(topic, f"Cockpit skips {', '.join(keys)}: {reason}")

    def failed(self, what: str, error: Exception) -> None:
        """Cockpit's own trouble inside one of the user's passes."""
        if self._strict or isinstance(error, Warning):  # the user has made warnings errors
            raise error
        self.warn(what, f"Cockpit goes on without {what}: {reason_of(error)}")

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._warned and not self._quiet:
            self._warned.add(topic)
            warnings.warn(message, CockpitWarning, stacklevel=2)

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()
        self._sinks.flush()

    def close(self) -> None:
        # In reverse order, and each even if a warning has raised.
        with ExitStack() as closing:
            closing.callback(self._sinks.close)
            if self._writer is not None:
                closing.callback(self._writer.close)
            self._restore_carried()
