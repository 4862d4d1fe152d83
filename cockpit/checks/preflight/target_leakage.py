"""A feature that alone explains the target was probably computed from it."""

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cockpit.checks.moments import as_columns
from cockpit.checks.preflight.result import Result, attempt
from cockpit.checks.preflight.sample import (
    as_numbers,
    checked_names,
    column_names,
    is_frame,
    named_input,
)
from cockpit.checks.preflight.subject import ABSENT, Subject
from cockpit.checks.relation import explained_shares, is_window
from cockpit.diagnosis.finding import Finding
from cockpit.errors import Skip
from cockpit.text import counted

_LEAK = 0.95
_MOST_ROWS, _MOST_FEATURES, _MOST_TARGETS = 20_000, 4096, 64
_MOST_VALUES = 2**22
_NO_CHOICE = "It is the only feature, so that may be the task."
_IDS = "Integers are taken for token ids, for which that may be the task."
_HISTORY = "The input looks like a series, whose last values often do predict the next."


@dataclass(frozen=True)
class _Table:
    """Features of shape (rows, columns) and targets of shape (rows, outputs), both in float64."""

    names: list[str]
    features: Tensor
    targets: Tensor
    categorical: list[bool]
    has_classes: bool
    excuse: str = ""


def check_target_leakage(
    data: Any, target: Hashable | Any = None, feature_names: Sequence[str] | None = None
) -> Result:
    """Warn of each feature whose squared correlation with the target is above 0.95.

    Categories have no order, so for them it is the share of the target's variance that their
    means explain.

    Args:
        data: A loader, as for `preflight`, or a pandas DataFrame.
        target: With a DataFrame, the name of the target's column, or its values row by row.
        feature_names: With a loader, the names of the input's columns. With a DataFrame, the
            columns to look at.

    Returns:
        A result whose `values["explained"]` holds each feature's share.
    """
    result = Result("target_leakage")
    if is_frame(data):
        return attempt(
            result, _judge, [_table_of_frame(data, target, checked_names(feature_names))]
        )
    if target is not None:
        raise TypeError("target is for a DataFrame; a loader's batches hold their targets")
    return Subject(ABSENT, None, data, feature_names=feature_names).run(result, target_leakage)


def target_leakage(subject: Subject, result: Result) -> None:
    inputs = subject.train.rows(subject.layout, "input")
    target = next(iter(subject.train.rows(subject.layout, "target").values()), None)
    if target is None:
        raise Skip("the batches hold no target")
    named, tables = named_input(inputs, subject.feature_names), []
    for key, values in inputs.items():
        own = subject.feature_names if named and named[0] == key else None
        if table := _table_of_tensors(key, values, target, own, len(inputs) == 1):
            tables.append(table)
    if not tables:
        raise Skip("the inputs are no table with one target for each row")
    _judge(tables, result)


def _table_of_tensors(
    key: str, values: Tensor, target: Tensor, names: list[str] | None, is_alone: bool
) -> _Table | None:
    if len(values) != len(target) or values.shape == target.shape != (len(target), 1):
        return None
    is_series = values.ndim == 3
    if is_series and target.shape[:2] == values.shape[:2] and target.shape[1] > 1:
        values, target = values.flatten(0, 1), target.flatten(0, 1)
    steps = values.shape[1] if names and values.ndim == 3 and values.shape[2] == len(names) else 0
    features, targets = as_columns(values, 0), as_columns(target, 0)
    if features.shape[1] > _MOST_FEATURES or targets.shape[1] > _MOST_TARGETS:
        return None
    stride = 1 + max(len(features) // _MOST_ROWS, features.numel() // _MOST_VALUES)
    features, targets = features[::stride].double(), targets[::stride].double()
    if names and steps:
        names = [f"{name}[{step}]" for step in range(steps) for name in names]
    excuse = _HISTORY if is_series or (names is None and is_window(features)) else ""
    excuse = _IDS if names is None and not values.is_floating_point() else excuse
    excuse = _NO_CHOICE if is_alone and features.shape[1] == 1 else excuse
    if names is None or len(names) != features.shape[1]:
        names = column_names(key, features.shape[1])
    has_classes = not target.is_floating_point() and targets.shape[1] == 1
    return _Table(names, features, targets, [False] * len(names), has_classes, excuse)


def _table_of_frame(frame: Any, target: Any, names: list[str] | None) -> _Table:
    columns = [(str(name), frame.iloc[:, index]) for index, name in enumerate(frame.columns)]
    known = ", ".join(name for name, _ in columns[:30])
    if not hasattr(target, "shape") and not isinstance(target, list):
        if target not in frame.columns:
            raise ValueError(f"target must name one of the columns {known}; got {target!r}")
        target = frame[target]
    series = sys.modules["pandas"].Series(target.tolist() if torch.is_tensor(target) else target)
    if len(series) != len(frame):
        raise ValueError(f"target has {len(series)} rows, and the DataFrame {len(frame)}")
    if unknown := set(names or ()) - {name for name, _ in columns}:
        raise ValueError(f"no column is called {min(unknown)!r}; the columns are {known}")
    own = None if series.name is None else str(series.name)
    columns = [(n, c) for n, c in columns if n != own and (names is None or n in names)]
    if not columns:
        raise ValueError("the DataFrame has no column but the target")
    numbers, categorical = zip(*(as_numbers(column) for _, column in columns), strict=True)
    targets, has_classes = as_numbers(series)
    features = torch.stack(numbers, 1)
    has_classes = has_classes or series.dtype.kind in "biu"
    return _Table([n for n, _ in columns], features, targets[:, None], [*categorical], has_classes)


def _judge(tables: list[_Table], result: Result) -> None:
    explained: dict[str, float] = {}
    for table in tables:
        shares, rows = explained_shares(
            table.features, table.targets, table.has_classes, table.categorical
        )
        for name, share in zip(table.names, shares, strict=True):
            explained[name] = share
            if share > _LEAK:
                result.findings.append(_finding(name, share, rows, table.excuse))
    result.findings.sort(key=lambda finding: -finding.evidence["explained"])
    del result.findings[10:]
    result.values = {"explained": explained}
    best = max(explained, key=explained.__getitem__)
    result.summary = f"of {counted(len(explained), 'feature')}, {best} explains the most of the "
    result.summary += f"target: {explained[best]:.1%}"


def _finding(name: str, share: float, rows: int, excuse: str) -> Finding:
    message = f"This feature alone explains {share:.1%} of the target. {excuse}".strip()
    fix = "Drop it, unless it will be known at the time of a real prediction."
    severity, evidence = "info" if excuse else "warning", {"explained": share, "rows": rows}
    return Finding("target_leakage", severity, None, name, message, evidence, fix)
