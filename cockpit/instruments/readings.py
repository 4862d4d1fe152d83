"""A log as instruments see it: arrays by key, over the steps on display."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np

from cockpit.instruments.axis import Axis, time_axis
from cockpit.instruments.marks import Array
from cockpit.instruments.series import Series
from cockpit.log import Log
from cockpit.log.columns import columns_of, is_recent, non_finite_since
from cockpit.text import counted

Column = tuple[list[int], list[Any]]
Reduction = Callable[[Array], Any]

# The quantity that measures a vital on tracked steps, where their names differ.
_TRACKED_AS = {"loss": "mini_batch_loss"}


def total_norm(norms: Array) -> Array:
    """The norm of the whole from those of its tensors, along the last axis."""
    return np.hypot.reduce(np.abs(norms), axis=-1)


def total(parts: Array) -> Array:
    """The sum over the tensors, along the last axis."""
    return np.sum(parts, axis=-1)


def as_numbers(value: Any) -> Array | None:
    """A number or a nested list of numbers as an array, and None for anything else."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return array.astype(float, copy=False) if array.dtype.kind in "biuf" and array.size else None


class Readings:
    """A snapshot of a log, which may go on growing in another thread.

    Args:
        discard: Leave out the steps below this one.
        log_steps: Whether steps go on a logarithmic axis.

    Attributes:
        findings: All that the log holds, whichever steps are on display.
        checkpoints: The steps of all checkpoints.
        spikes: All events of that kind.
    """

    def __init__(self, log: Log, discard: int | None = None, log_steps: bool = False) -> None:
        self.log = log
        self.log_steps = log_steps
        self.discard = discard
        self._first, self._last = -math.inf if discard is None else discard, math.inf
        self._columns = _by_key(log.metrics, self._first) | _by_key(log.steps, self._first)
        self._notes = _by_key(log.notes, self._first)
        self._whole_vitals = log.vitals
        self._vitals = {
            key: (steps[(start := bisect_left(steps, self._first)) :], values[start:])
            for key, (steps, values) in self._whole_vitals.items()
        }
        self.findings = list(log.findings)
        self.checkpoints = [e["step"] for e in list(log.events) if e["event"] == "checkpoint"]
        self.spikes = [event for event in list(log.events) if event["event"] == "spike"]
        self._ends_read: dict[str, int] | None = None
        self._find_steps()

    def _find_steps(self) -> None:
        columns = (*self._columns.values(), *self._vitals.values())
        self._steps = sorted(set().union(*(steps for steps, _ in columns)))
        marked = [*self.checkpoints, *(finding["step"] for finding in self.findings)]
        self._ends = [*self._steps[:1], *self._steps[-1:], *filter(self.shows, marked)]

    def has_reached(self, step: int | None) -> bool:
        """Whether `step` is past. The last frame has what comes later still, or at no step."""
        is_last_frame = not self._steps or self._last >= self._steps[-1]
        return is_last_frame or (step is not None and step <= self._last)

    def shows(self, step: int | None) -> bool:
        return step is not None and step >= self._first and self.has_reached(step)

    def is_recent(self, step: float) -> bool:
        """Whether a value from `step` may stand for the present, without naming its step."""
        steps = self.steps
        return not steps or is_recent(step, steps[0], steps[-1])

    def watched(self) -> tuple["Readings", dict[str, int]]:
        """The same run, and a dict in which it enters the last step of each key that is read."""
        watched = copy(self)
        watched._ends_read = {}
        return watched, watched._ends_read

    def _note_read(self, key: str, steps: Sequence[int] | Array) -> None:
        if self._ends_read is not None and len(steps):
            self._ends_read[key] = int(steps[-1])

    def until(self, step: int) -> "Readings":
        """The same run as it stood after `step`."""
        earlier = copy(self)
        earlier._last = step
        return earlier

    def between(self, first: float, last: float) -> "Readings":
        """A stretch of the run, with each key's nearest value on either side, so lines go on."""

        def cut(columns: dict[str, Column]) -> dict[str, Column]:
            parts = {}
            for key, (steps, values) in columns.items():
                kept = slice(max(bisect_left(steps, first) - 1, 0), bisect_right(steps, last) + 1)
                parts[key] = steps[kept], values[kept]
            return parts

        part = copy(self)
        part._columns, part._vitals = cut(self._columns), cut(self._vitals)
        part.checkpoints = [step for step in self.checkpoints if first <= step <= last]
        part.findings = [f for f in self.findings if first <= (f["step"] or 0) <= last]
        part.log = copy(self.log)
        part.log.events = [event for event in self.log.events if first <= event["step"] <= last]
        part.log.findings = part.findings
        part._find_steps()
        start, end = (part._steps[0], part._steps[-1]) if part._steps else (first, last)
        notes = {step: row for step, row in self.log.notes.items() if start <= step <= end}
        part._notes = _by_key(notes, self._first)
        return part

    def on_log_steps(self, log_steps: bool) -> "Readings":
        other = copy(self)
        other.log_steps = log_steps
        return other

    def __contains__(self, key: str) -> bool:
        return key in self._columns and self._columns[key][0][0] <= self._last

    @property
    def logged_keys(self) -> list[str]:
        return [key for key in self._columns if key in self]

    @property
    def skipped_keys(self) -> list[str]:
        """The keys that were skipped, and never measured."""
        return [key for key in self._notes if key not in self and self.skip_reason(key)]

    @property
    def steps(self) -> list[int]:
        """The steps that have a vital, a quantity or a metric."""
        return self._steps[: bisect_right(self._steps, self._last)]

    @property
    def step_axis(self) -> Axis:
        """The axis that all series share. It spans the whole run, also in an earlier frame."""
        return time_axis(self._ends or [0], self.log_steps)

    def column(self, key: str) -> Column:
        """The steps that have `key`, and its values as they were logged."""
        column = self._visible(self._columns, key)
        self._note_read(key, column[0])
        return column

    def first_step(self, key: str) -> int | None:
        """The first step that has `key`, also if this frame has yet to reach it."""
        return self._columns[key][0][0] if key in self._columns else None

    def series(self, key: str, reduce: Reduction | None = None) -> Series:
        """One number per step. Values of any other shape are ignored.

        Args:
            reduce: Turns the array that was logged at a step into a number.
        """
        return self._series(key, self.column(key), reduce)

    @property
    def vital_keys(self) -> list[str]:
        return [key for key, (steps, _) in self._vitals.items() if steps and steps[0] <= self._last]

    def vital(self, key: str) -> Series:
        """`loss`, `grad_norm` or a learning rate, at every step that the log knows it for."""
        tracked = _TRACKED_AS.get(key, key)
        if key in self.vital_keys:
            return self._series(tracked, self._visible(self._vitals, key), None)
        return self.series(tracked, total_norm if key == "grad_norm" else None)

    def non_finite_since(self, vital: str) -> int | None:
        """The step from which a vital has stayed NaN or infinite, be that on display or not."""
        return non_finite_since(*self._visible(self._whole_vitals, vital))

    def _series(self, key: str, column: Column, reduce: Reduction | None) -> Series:
        steps, values = column
        with np.errstate(all="ignore"):
            numbers, kept = _reduced(values, reduce)
        inexact, stderr = np.zeros(len(steps), dtype=bool), np.full(len(steps), np.nan)
        intervals = np.full((len(steps), 2), np.nan)
        for step, note in self.notes_on(key):
            index = bisect_left(steps, step)
            if index < len(steps) and steps[index] == step:
                inexact[index] = bool(note.get("method"))
                if isinstance(note.get("stderr"), int | float):
                    stderr[index] = note["stderr"]
                intervals[index] = note.get("interval", np.nan)
        at = np.array(steps, dtype=float)[kept]
        self._note_read(key, at)
        known = None if np.isnan(intervals).all() else intervals[kept]
        return Series(at, numbers[kept], inexact[kept], stderr[kept], self.log_steps, known)

    def tensor_names(self, step: int, count: int) -> list[str]:
        """Names for the entries of a list that was logged at `step`."""
        parameters = self.log.parameters_at(step)
        if len(parameters) == count:
            return [str(parameter["name"]) for parameter in parameters]
        return [f"tensor {index}" for index in range(count)]

    def skip_reason(self, key: str) -> str:
        """The latest reason for which `key` was skipped, or an empty string."""
        reasons = [note["skipped"] for _, note in self.notes_on(key) if note.get("skipped")]
        return str(reasons[-1]) if reasons else ""

    def methods(self, key: str) -> list[str]:
        """The methods by which `key` was measured, where that was not exactly."""
        methods = Counter(method for _, note in self.notes_on(key) for method in _methods(note))
        measured = len(self.column(key)[0])
        return [name if n >= measured else f"{name} (some steps)" for name, n in methods.items()]

    def remarks(self, key: str) -> list[str]:
        """The methods by which `key` was measured, how often it was skipped, and if it waits."""
        remarks = self.methods(key)
        notes = [note for _, note in self.notes_on(key) if note.get("skipped")]
        if skips := [note["skipped"] for note in notes if not note.get("postponed")]:
            remarks.append(f"skipped at {counted(len(skips), 'step')}: {skips[-1]}")
        if notes and notes[-1].get("postponed"):
            remarks.append(f"postponed: {notes[-1]['skipped']}")
        return remarks

    def notes_on(self, key: str) -> list[tuple[int, Mapping[str, Any]]]:
        """Each note on `key`, after its step."""
        notes = zip(*self._visible(self._notes, key), strict=True)
        return [(step, note) for step, note in notes if isinstance(note, dict)]

    def _visible(self, columns: Mapping[str, Column], key: str) -> Column:
        steps, values = columns.get(key, ([], []))
        stop = bisect_right(steps, self._last)
        return steps[:stop], values[:stop]


def _by_key(table: Mapping[int, Mapping[str, Any]], first: float) -> dict[str, Column]:
    # Copying a dict is atomic, whereas a loop over one fails if training adds to it meanwhile.
    rows = {step: dict(row) for step, row in dict(table).items() if step >= first}
    return {key: (list(column), list(column.values())) for key, column in columns_of(rows).items()}


def _reduced(values: list[Any], reduce: Reduction | None) -> tuple[Array, Any]:
    """A number for each value, and an index of those that had one."""
    if reduce in (None, total, total_norm) and (table := as_numbers(values)) is not None:
        # Long runs are regular, and reduce in one go.
        table = table.reshape(len(values), -1)
        if reduce is not None:
            return reduce(table), slice(None)
        if table.shape[1] == 1:
            return table[:, 0], slice(None)
    numbers, kept = np.zeros(len(values)), np.zeros(len(values), dtype=bool)
    for index, value in enumerate(values):
        array = as_numbers(value)
        if array is not None and reduce is not None:
            array = as_numbers(reduce(np.atleast_1d(array)))
        if array is not None and array.size == 1:
            numbers[index], kept[index] = array.item(), True
    return numbers, kept


def _methods(note: Mapping[str, Any]) -> list[str]:
    methods = note.get("method") or []
    return [str(method) for method in (methods if isinstance(methods, list) else [methods])]
