"""The loss, the learning rate and the gradient norm of every step, as columns in the log."""

import math
import re
from array import array
from collections.abc import Iterator
from typing import Any

from cockpit.log.columns import Column, Table
from cockpit.log.values import is_numbers

VITALS = ("loss", "learning_rate", "grad_norm")
RATE = re.compile(r"learning_rate(?:_(\d{1,6}))?")
"""The key of a parameter group's learning rate."""

Columns = dict[str, list[float | None]]
"""By key, a value for each step from the record's own on. None is unknown."""


def rate_key(group: int) -> str:
    return f"learning_rate_{group}" if group else "learning_rate"


def as_records(rows: Table) -> Iterator[dict[str, Any]]:
    """One for each run of consecutive steps."""
    steps = sorted(rows)
    starts = [i for i, step in enumerate(steps) if step - 1 not in rows]
    for start, end in zip(starts, [*starts[1:], None], strict=False):
        run = [rows[step] for step in steps[start:end]]
        keys = dict.fromkeys(key for row in run for key in row)
        yield {"step": steps[start], "vitals": {key: [row.get(key) for row in run] for key in keys}}


def shortened(columns: Columns) -> dict[str, Any]:
    """The fields of a record. A column of float32 values needs only half the digits."""
    narrow = [key for key, values in columns.items() if values == as_float32(values)]
    short = {key: [x and float(f"{x:.9g}") for x in columns[key]] for key in narrow}
    return {"vitals": columns | short, "float32": narrow}


def as_float32(values: list[float | None]) -> list[float | None]:
    rounded = array("f", [0 if value is None else value for value in values])
    return [None if old is None else new for old, new in zip(values, rounded, strict=True)]


def from_other_records(
    values: Table, metrics: Table, observations: Table, events: list[dict[str, Any]]
) -> dict[str, Column]:
    """What a log says of the vitals without their own records. The more exact source wins."""
    found: dict[str, Column] = {key: {} for key in VITALS}

    def take(key: str, step: Any, value: Any) -> None:
        if type(value) in (int, float) and type(step) in (int, float) and abs(step) < 2**63:
            found.setdefault(key, {})[int(step)] = value

    for row in observations.values():
        trace = row.get("losses")
        for key, name in (("loss", "values"), ("learning_rate", "rates")):
            if (
                isinstance(trace, dict)
                and type(trace.get("steps")) is type(trace.get(name)) is list
            ):
                for step, value in zip(trace["steps"], trace[name], strict=False):
                    take(key, step, value)
    # Such a trace has the highest rate of any group, which need not be the first group's.
    if any(rate_key(1) in row for row in metrics.values()):
        found["learning_rate"].clear()
    for step, row in metrics.items():
        for key in filter(RATE.fullmatch, row):
            take(key, step, row[key])
    for step, row in values.items():
        take("loss", step, row.get("mini_batch_loss"))
        norms = row.get("grad_norm")
        take("grad_norm", step, math.hypot(*row["grad_norm"]) if is_numbers(norms) else norms)
    if not found["loss"]:
        for event in events:
            if event["event"] == "training_loss":
                take("loss", event["step"], event["data"].get("loss"))
    return found
