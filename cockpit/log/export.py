"""A log as CSV, in which a spreadsheet finds no formula."""

import csv
import json
import math
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from cockpit.log.columns import Column, columns_of, free_name, spread_columns
from cockpit.log.contents import Log
from cockpit.text import printable

# Where the list separator is a semicolon, a spreadsheet starts a new cell after one.
_FORMULA_START = re.compile(r"""(^|;)(?=[ "]*[=+\-@＝＋－＠])""")


def export_csv(log: Log, path: Path) -> None:
    """Write a row per step: quantities, metrics, vitals, then `key:field` for a note's fields."""
    columns = spread_columns(log.vitals, log.steps, log.metrics, log.parameters_at)
    for name, column in _note_columns(log).items():
        columns[free_name(name, "notes", columns)] = column
    steps = sorted(set().union(*columns.values()))
    rows = ([step, *(column.get(step) for column in columns.values())] for step in steps)
    write_table(path, ["step", *columns], rows)


def write_table(path: Path, titles: list[str], rows: Iterable[list[Any]]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(_cell, row) for row in chain([titles], rows))
    return path


def _note_columns(log: Log) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for key, notes in columns_of(log.notes).items():
        for field, column in columns_of(notes).items():
            if field == "method":
                column = {step: " ".join(methods) for step, methods in column.items()}
            # A colon, so that `trace:stderr` is not taken for the trace of a tensor.
            columns[free_name(f"{key}:{field}", "notes", columns)] = column
    return columns


def _cell(value: Any) -> Any:
    if isinstance(value, float) and math.isnan(value):
        return "NaN"
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return _FORMULA_START.sub(r"\1'", printable(value)) if isinstance(value, str) else value
