"""The mean and the spread of each input and each target."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.checks.moments import MOST_CHANNELS, as_columns, column_moments, feature_axis
from cockpit.checks.preflight.columns import (
    WIDEST_TABLE,
    checked_names,
    column_names,
    named_input,
)
from cockpit.checks.preflight.rescaling import model_rescales, target_is_harmless
from cockpit.checks.preflight.result import Result, attempt
from cockpit.checks.preflight.subject import ABSENT, Subject
from cockpit.diagnosis.data_faults import off_scale
from cockpit.diagnosis.finding import Finding
from cockpit.errors import Skip
from cockpit.text import counted, number

_MOST_VALUES = 2**22


@dataclass(frozen=True)
class _Column:
    name: str
    mean: float
    std: float
    low: float
    high: float
    varies: bool  # In most rows.

    @property
    def is_standard(self) -> bool:
        return abs(self.mean) < 0.1 and 0.5 < self.std < 2

    @property
    def scale(self) -> str | None:
        return off_scale(math.hypot(self.mean, self.std), self.std, self.low, self.high)

    def __str__(self) -> str:
        return (
            f"mean {number(self.mean)} and standard deviation {number(self.std)}, "
            f"from {number(self.low)} to {number(self.high)}"
        )


def check_scaling(
    train_loader: Iterable[Any],
    feature_names: Sequence[str] | None = None,
    *,
    model: nn.Module | None = None,
    lossfunc: Callable[..., Any] | None = None,
) -> Result:
    """Report each column outside |mean| < 0.1 and 0.5 < std < 2, and warn if it is far off.

    Pixels in 0..1, token ids and columns of zeros and ones are left alone. With `model`, so is an
    input that the model scales itself. The arguments are those of `preflight`.
    """
    names = checked_names(feature_names)
    subject = Subject(ABSENT if model is None else model, lossfunc, train_loader)
    check_feature_names(subject, names)
    return attempt(Result("scaling"), partial(scaling, subject, names), subject)


def check_feature_names(subject: Subject, names: list[str] | None) -> None:
    if names is not None and subject.train.batches:
        named_input(subject.layout.input_tensors(subject.train.first), names)


def scaling(subject: Subject, names: list[str] | None, result: Result) -> None:
    inputs, targets = (subject.train.rows(subject.layout, role) for role in ("input", "target"))
    if not inputs:
        raise Skip("the inputs hold no values")
    named = named_input(inputs, names)
    for key, values in inputs.items():
        axis, own = (named[1], names) if named and named[0] == key else (None, None)
        # Other integers than an image's bytes are ids, unless a layer takes them for amounts.
        are_amounts = values.is_floating_point() or (
            values.dtype == torch.uint8 and values.ndim > 2
        )
        excuse = partial(model_rescales, subject, key, _is_far, "" if are_amounts else "Ids.")
        found = _findings("input_scale", key, values, axis, own, excuse)
        result.findings += [f for f in found if are_amounts or f.severity != "info"]
    for key, values in targets.items():
        if values.is_floating_point():
            excuse = partial(target_is_harmless, subject, values)
            result.findings += _findings("target_scale", key, values, None, None, excuse)
    result.findings.sort(key=lambda finding: finding.severity == "info")
    rows = result.values["rows"] = len(next(iter(inputs.values())))
    remarks = counted(len(result.findings), "remark") if result.findings else "nothing off scale"
    result.summary = f"{remarks} in {counted(rows, 'example')}"


def _findings(
    code: str,
    key: str,
    values: Tensor,
    axis: int | None,
    names: list[str] | None,
    excuse: Callable[[Callable[[Tensor], Tensor]], str],
) -> list[Finding]:
    values = values[:: max(values.numel() // _MOST_VALUES, 1)].double()
    whole = next(iter(_measured(values.reshape(-1, 1), [key])), None)
    if whole is None:
        return []
    is_table = names is not None or (values.ndim <= 2 and values.shape[1:].numel() <= WIDEST_TABLE)
    is_unit = whole.low >= 0 and whole.high <= 1 and not whole.scale
    is_shares = values.ndim == 2 and bool(((values.sum(1) - 1).abs() < 1e-3).all())
    if is_unit and (not is_table or is_shares):
        return []
    axis = feature_axis(values) if axis is None else axis
    table = values.reshape(-1, 1) if axis is None else as_columns(values, axis)
    labels = names or column_names(key, table.shape[1])
    columns = _measured(table, labels)
    far = [
        column
        for column in columns
        # The corners of an image hardly vary, which is no fault.
        if column.scale == "large"
        or (column.scale and (whole.scale == "small" or (is_table and column.varies)))
    ]
    far_names = {column.name for column in far}
    off = [column for column in columns if not column.is_standard and column.name not in far_names]
    places = [index for index, label in enumerate(labels) if label in far_names]
    reason = excuse(partial(_shuffled, axis, places)) if far else ""
    severity = "info" if reason else "warning"
    is_one_fault = names is None and len(far) > max(MOST_CHANNELS, 0.8 * len(columns))
    if is_table and not is_one_fault:
        far.sort(key=lambda column: -abs(math.log(math.hypot(column.mean, column.std))))
        found = [_finding(code, severity, column, "far", reason) for column in far]
        return found + [_finding(code, "info", column, "near") for column in off]
    if len(far) == 1 or (far and len(far) < len(columns) / 10):
        return [_finding(code, severity, column, "far", reason) for column in far[:WIDEST_TABLE]]
    if far:
        return [_finding(code, severity, whole if whole.scale else far[0], "far", reason)]
    return [] if whole.is_standard else [_finding(code, "info", whole, "near")]


def _measured(table: Tensor, names: list[str]) -> list[_Column]:
    """Missing values are left out, and so are columns of nothing but zeros and ones."""
    found = column_moments(table)
    std = found.std * (found.finite.double() / (found.finite - 1).clamp_min(1)).sqrt()
    is_flag = ((table == 0) | (table == 1) | ~table.isfinite()).all(0).tolist()
    numbers = torch.stack([found.mean, std, found.min, found.max], 1).tolist()
    varies = ((table != table.nanmedian(0).values).sum(0) > len(table) / 2).tolist()
    return [
        _Column(name, row[0], row[1], row[2], row[3], varying)
        for name, row, varying, skip in zip(names, numbers, varies, is_flag, strict=True)
        if not skip
    ]


def _is_far(values: Tensor) -> bool:
    return any(c.scale for c in _measured(values.double().reshape(-1, 1), [""]))


def _shuffled(axis: int | None, columns: list[int], tensor: Tensor) -> Tensor:
    """With the values of these columns moved to other rows."""
    if axis is None:
        return tensor.roll(1, 0)
    chosen = torch.zeros(tensor.shape[axis] if axis else tensor[0].numel(), dtype=torch.bool)
    chosen[columns] = True
    shape = (-1, *[1] * (tensor.ndim - 1 - axis)) if axis else tensor.shape[1:]
    return torch.where(chosen.view(shape).to(tensor.device), tensor.roll(1, 0), tensor)


def _finding(code: str, severity: str, column: _Column, distance: str, reason: str = "") -> Finding:
    message = f"It has {column}."
    fix = "Subtract the training set's mean and divide by its standard deviation."
    if distance == "far" and not reason:
        message += f" That is far too {column.scale}."
        if column.low >= 0 and 200 < column.high <= 255 and column.high.is_integer():
            fix += " Pixels in 0..255 can be divided by 255."
        elif column.low >= 0 and 0.003 < column.high < 0.004:
            fix = f"Were pixels divided by 255 twice? {fix}"
    evidence = {"mean": column.mean, "std": column.std, "min": column.low, "max": column.high}
    message = f"{message} {reason}".strip()
    return Finding(code, severity, None, column.name, message, evidence, "" if reason else fix)
