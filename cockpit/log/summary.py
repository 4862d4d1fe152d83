"""A log in a few tables of text."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from datetime import timedelta
from itertools import pairwise
from typing import Any, NamedTuple

from cockpit.log.columns import (
    TOTALS,
    Column,
    columns_of,
    is_recent,
    non_finite_since,
    parameter_count,
)
from cockpit.log.contents import Log, Series
from cockpit.log.values import is_numbers
from cockpit.text import as_of, counted, printable, table

_Row = list[str]

_MAX_REASONS = 3
_MAX_TEXT = 24
_LONGEST_SECONDS = 1e9


def summarize(log: Log) -> str:
    """The range of each vital, quantity and metric, what is not exact, and what was skipped."""
    notes = columns_of(log.notes)
    vitals = {key: series for key, series in log.vitals.items() if series.steps}
    steps = {*log.steps, *log.metrics}.union(*(series.steps for series in vitals.values()))
    span = min(steps, default=0), max(steps, default=0)

    def ranges(title: str, columns: dict[str, Column], noted: dict[str, Column]) -> str:
        rows = [[k, *key_range(k, c, noted.get(k, {}), span, _cell)] for k, c in columns.items()]
        return _table([title, "Steps", "First", "Last", "Min", "Max", ""], rows, numeric=5)

    quantities = {key: column for key, column in columns_of(log.steps).items() if key != "time"}
    blocks = [
        "\n".join(_overview(log, vitals)),
        ranges("Vital", {key: dict(zip(*s, strict=True)) for key, s in vitals.items()}, {}),
        ranges("Quantity", quantities, notes),
        ranges("Metric", columns_of(log.metrics), {}),
        _table(["Not exact", "Steps", "From step", "Method"], _method_rows(notes), numeric=2),
        _table(["Skipped", "Steps", "From step", "Reason"], _skip_rows(notes), numeric=2),
        _table(["Event", "Count"], _event_rows(log), numeric=1),
    ]
    return "\n\n".join(filter(None, blocks))


def _overview(log: Log, vitals: dict[str, Series]) -> list[str]:
    lines = [printable(str(log.path))] if log.path else []
    if steps := set(log.steps).union(*(series.steps for series in vitals.values())):
        lines.append(f"Steps {min(steps)} to {max(steps)}")
    for key, name in (("loss", "Loss"), ("grad_norm", "Gradient norm")):
        if key in vitals and (since := non_finite_since(*vitals[key])) is not None:
            lines.append(f"{name} not finite since step {since}")
    if log.steps:
        span = f"from step {min(log.steps)} to {max(log.steps)}"
        lines.append(f"{counted(len(log.steps), 'tracked step')}, {span}{_duration(log)}")
    else:
        lines.append("No tracked steps")
    if parameters := log.meta.get("parameters"):
        size = parameter_count(parameters)
        lines.append(f"{counted(size, 'parameter')} in {counted(len(parameters), 'tensor')}")
    return lines


class Duration(NamedTuple):
    """So many seconds went by over so many steps, the last of which is `until`."""

    seconds: float
    steps: int
    until: int


def duration(log: Log, last_step: float = math.inf) -> Duration | None:
    """The time between the tracked steps up to `last_step`, without the pause before a resume.

    None if the log has no two readings of the clock without a resume between them.
    """
    clock = zip(*log.series("time"), strict=True)
    readings = [(step, time) for step, time in clock if step <= last_step and _is_number(time)]
    stretches = [
        Duration(then - now, end - start, end)
        for (start, now), (end, then) in pairwise(readings)
        if bisect_right(log.resumed_at, start) == bisect_right(log.resumed_at, end)
        and 0 <= then - now < _LONGEST_SECONDS
    ]
    if not stretches:
        return None
    seconds, steps, ends = zip(*stretches, strict=True)
    return Duration(sum(seconds), sum(steps), ends[-1])


def _duration(log: Log) -> str:
    if (found := duration(log)) is None:
        return ""
    text = f", over {timedelta(seconds=round(found.seconds))}"
    return f"{text} without the pauses before resuming" if any(log.resumed_at) else text


def key_range(
    key: str,
    column: Column,
    notes: Mapping[int, Mapping[str, Any]],
    span: tuple[int, int],
    text: Callable[[Any], str],
) -> _Row:
    """The count, first, last, lowest and highest of a key's values, and remarks on them.

    Args:
        notes: Those on the key, by step.
        span: The first and the last step of the run.
        text: Writes a value that is neither a list nor a dict.
    """
    steps, values, remarks = list(column), list(column.values()), []
    age = [] if is_recent(steps[-1], *span) else [f"last {as_of(steps[-1])}"]
    if key in TOTALS and any(map(is_numbers, values)):
        name, total = TOTALS[key]
        values = [total(value) if is_numbers(value) else value for value in values]
        remarks.append(f"{name} over all tensors")
    bounds = {
        step: note["interval"][0]
        for step, note in notes.items()
        if "interval" in note and column.get(step) == math.inf
    }
    first, last = (
        f">= {text(bounds[steps[i]])}"
        if steps[i] in bounds
        else _size(values[i]) or text(values[i])
        for i in (0, -1)
    )
    if all(isinstance(value, list | dict) for value in values):
        return [f"{len(values):,}", "", "", "", "", "; ".join([last, *age])]
    numbers = [value for value in values if _is_number(value)]
    finite = [number for number in numbers if abs(number) < math.inf]
    if bounds:
        remarks.append(f"{len(bounds):,} with a lower bound only")
    if broken := len(numbers) - len(finite) - len(bounds):
        remarks.append(f"{broken:,} not finite")
    if 0 < len(numbers) < len(values):
        remarks.append(f"{len(values) - len(numbers):,} not numeric")
    extremes = [text(min(finite)), text(max(finite))] if finite else ["", ""]
    return [f"{len(values):,}", first, last, *extremes, "; ".join([*remarks, *age])]


def _method_rows(notes: dict[str, Column]) -> list[_Row]:
    rows = []
    for key, column in notes.items():
        methods = {step: ", ".join(note.get("method", ())) for step, note in column.items()}
        rows += [_steps_row(key, steps, method) for method, steps in _group(methods)]
    return rows


def _skip_rows(notes: dict[str, Column]) -> list[_Row]:
    rows = []
    for key, column in notes.items():
        skips = {step: note["skipped"] for step, note in column.items() if "skipped" in note}
        groups = _group({step: reason or "no reason given" for step, reason in skips.items()})
        rows += [_steps_row(key, steps, reason) for reason, steps in groups[:_MAX_REASONS]]
        if others := groups[_MAX_REASONS:]:
            steps = [step for _, group in others for step in group]
            rows.append(_steps_row(key, steps, counted(len(others), "other reason")))
    return rows


def _group(texts: dict[int, str]) -> list[tuple[str, list[int]]]:
    """The steps of each text that is not empty, the most frequent first."""
    steps = defaultdict(list)
    for step, text in texts.items():
        if text:
            steps[text].append(step)
    return sorted(steps.items(), key=lambda group: -len(group[1]))


def _steps_row(key: str, steps: list[int], text: str) -> _Row:
    return [key, f"{len(steps):,}", str(min(steps)), text]


def _event_rows(log: Log) -> list[_Row]:
    counts = Counter(event["event"] for event in log.events)
    return [[name, f"{count:,}"] for name, count in counts.items()]


def _size(value: Any) -> str:
    if isinstance(value, dict):
        return counted(len(value), "field")
    if isinstance(value, list):
        nested = bool(value) and isinstance(value[0], list)
        return counted(len(value), "list" if nested else "value")
    return ""


def _cell(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 3]}..."


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _table(titles: _Row, rows: list[_Row], numeric: int) -> str:
    """The `numeric` columns after the first are flush right. Nothing without rows."""
    return table([titles, *rows], right=range(1, numeric + 1), widest=40) if rows else ""
