"""Look at the values of the data: whether they are on a scale that trains, and none is missing."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture.criteria import ElementCriterion
from cockpit.capture.graph import leaves_of
from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.checks.experiments import main_tensor
from cockpit.checks.moments import MOST_CHANNELS, as_columns, column_moments, feature_axis, moments
from cockpit.checks.preflight.baseline import loss_and_term
from cockpit.checks.preflight.result import Result, add_finding
from cockpit.checks.preflight.sample import WIDEST_TABLE, column_names, named_input, rows_first
from cockpit.checks.preflight.subject import ABSENT, Subject
from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.thresholds import off_scale
from cockpit.errors import Skip
from cockpit.internals import NormBase
from cockpit.text import counted, number

_MOST_VALUES = 2**22
_NORMS = (NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_NOT_COMPARED = "The loss does not compare it with the output as it is."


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
    given = ABSENT if model is None else model
    subject = Subject(given, lossfunc, train_loader, feature_names=feature_names)
    return subject.run(Result("scaling"), scaling)


def scaling(subject: Subject, result: Result) -> None:
    inputs, targets = (subject.train.rows(subject.layout, role) for role in ("input", "target"))
    if not inputs:
        raise Skip("the inputs hold no values")
    named = named_input(inputs, names := subject.feature_names)
    for key, values in inputs.items():
        axis, own = (named[1], names) if named and named[0] == key else (None, None)
        # Other integers than an image's bytes are ids, unless a layer takes them for amounts.
        are_amounts = values.is_floating_point() or (
            values.dtype == torch.uint8 and values.ndim > 2
        )
        excuse = partial(_model_rescales, subject, key, "" if are_amounts else "Ids.")
        found = _findings("input_scale", key, values, axis, own, excuse)
        result.findings += [f for f in found if are_amounts or f.severity != "info"]
    for key, values in targets.items():
        if values.is_floating_point():
            excuse = partial(_target_is_harmless, subject, values)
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


def _model_rescales(
    subject: Subject, key: str, otherwise: str, shuffle: Callable[[Tensor], Tensor]
) -> str:
    """Why the first layer with weights that the columns reach takes no harm, or "" if it may.

    `otherwise` is the answer if there is no such layer, or no model.
    """
    with suppress(Exception):
        batch, axis = subject.usable_batches[0], subject.train.batch_axis(subject.layout)
        own = subject.layout.input_tensors(batch)[key]
        shuffled = rows_first(shuffle(rows_first(own, axis)), axis)
        changed = map_tensors(batch, lambda tensor: shuffled if tensor is own else tensor)
        before, after = _layer_inputs(subject, batch), _layer_inputs(subject, changed)
        for (name, layer, one), (_, _, other) in zip(before, after, strict=False):
            reached = (one != other) & one.isfinite()
            if not reached.any():
                continue
            if isinstance(layer, _NORMS) or not one.is_floating_point():
                return f"Layer {name} ({type(layer).__name__}) takes care of that."
            is_untouched = bool(torch.isin(one[reached][:64], own.to(one)).all())
            if (is_untouched and own.is_floating_point()) or _is_far(one[reached]):
                return ""
            return f"The model rescales it before layer {name}."
    return otherwise


def _target_is_harmless(subject: Subject, values: Tensor, _shuffle: Any) -> str:
    """Why the loss deals with a target that is far off scale, or "" if that is not known."""
    with suppress(Exception), subject.trial() as trial:
        batch = subject.usable_batches[0]
        _, term = loss_and_term(trial, batch)
        size = moments(values).rms
        if term is None:
            output = main_tensor(trial.predict(trial.prepared(batch)))
            (target, *_) = subject.layout.target_tensors(batch).values()
            is_compared = output.numel() == target.numel()
            return "" if is_compared else _NOT_COMPARED
        if not isinstance(term, ElementCriterion) or term.kind == "binary":
            return _NOT_COMPARED
        if not 0.2 < moments(term.target).rms / size < 5:
            return _NOT_COMPARED
        if size > 1 and 0.3 < moments(term.prediction).rms / size < 3:
            return "The model's output is of the same size."
    return ""


def _layer_inputs(subject: Subject, batch: Any) -> list[tuple[str, nn.Module, Tensor]]:
    """What the first layers with weights, or with statistics, receive."""
    seen: list[tuple[str, nn.Module, Tensor]] = []

    def note(name: str, module: nn.Module, args: Any) -> None:
        if len(seen) < 16:
            seen.extend((name, module, tensor.clone()) for tensor in tensors_in(args)[:1])

    with subject.trial() as trial, torch.no_grad():
        for name, module in trial.model.named_modules():
            has_weights = any(weight.ndim > 1 for weight in module.parameters(recurse=False))
            is_layer = has_weights and not any(module.children())
            if is_layer or isinstance(module, (*_NORMS, nn.Linear, nn.MultiheadAttention)):
                module.register_forward_pre_hook(partial(note, name))
        trial.predict(trial.prepared(batch))
    return seen


def check_missing_values(
    model: nn.Module,
    lossfunc: Callable[..., Any] | None,
    train_loader: Iterable[Any],
    feature_names: Sequence[str] | None = None,
) -> Result:
    """Look for NaN and Inf in the batches, and see whether they reach the loss or the gradient.

    Those that the model or the loss masks are no fault. The arguments are those of `preflight`.
    """
    subject = Subject(model, lossfunc, train_loader, feature_names=feature_names)
    return subject.run(Result("missing_values"), missing_values)


def missing_values(subject: Subject, result: Result) -> None:
    layout, batches, names = subject.layout, subject.train.batches, subject.feature_names
    affected = [index for index, batch in enumerate(batches) if not subject.is_finite(batch)]
    result.values = {"batches": len(batches), "affected": len(affected)}
    result.summary = f"NaN or Inf in {len(affected) or 'none'} of "
    result.summary += counted(len(batches), "batch", "batches")
    harmful = next((index for index in affected[:8] if _does_harm(subject, batches[index])), None)
    if harmful is None:
        result.summary += "; the loss and the gradient stay finite" * bool(affected)
        return
    axis = subject.train.batch_axis(layout)
    inputs, targets = (
        {key: rows_first(tensor, axis) for key, tensor in pick(batches[harmful]).items()}
        for pick in (layout.input_tensors, layout.target_tensors)
    )
    key, tensor = next((k, t) for k, t in (inputs | targets).items() if not t.isfinite().all())
    named = named_input(inputs, names)
    where = _column(tensor, named[1], names) if names and named and named[0] == key else key
    if where == key and tensor.ndim == 2:
        where = _column(tensor, 0, column_names(key, tensor.shape[1]))
    message = (
        f"The data holds {result.summary}. In batch {harmful} it reaches the loss or the gradient."
    )
    fix = "Drop or fill the missing values, and check for a division by a spread of zero."
    add_finding(result, "non_finite", "error", where, message, fix, batch=harmful, kind="data")


def _column(tensor: Tensor, axis: int, names: list[str]) -> str:
    return names[int((~as_columns(tensor, axis).isfinite()).any(0).nonzero()[0])]


def _does_harm(subject: Subject, batch: Any) -> bool:
    if subject.failure and batch is subject.train.first:
        return True
    with subject.trial() as trial:
        try:
            loss = trial.loss(batch)
        except (RuntimeError, ValueError):  # BCE and distributions refuse a NaN.
            return True
        leaves = leaves_of(loss)
        if leaves:
            loss.backward()
        gradients = (leaf.grad.to_dense() for leaf in leaves if leaf.grad is not None)
        return not all(tensor.isfinite().all() for tensor in (loss, *gradients))
