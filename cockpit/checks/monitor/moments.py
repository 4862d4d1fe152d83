"""The size of a batch of numbers, as the log keeps it."""

import math
from typing import Any

import torch
from torch import Tensor

from cockpit.checks.moments import as_columns, column_moments, feature_axis, moments

_MOST_VALUES = 2**17


def first_rows(tensor: Tensor, most_values: int = _MOST_VALUES) -> Tensor:
    if tensor.ndim == 0 or tensor.numel() <= most_values:
        return tensor
    return tensor[: max(1, most_values * len(tensor) // tensor.numel())]


def is_plain(tensor: Tensor) -> bool:
    """Whether it holds real numbers in the usual layout."""
    unusual = tensor.is_nested or tensor.is_complex() or tensor.is_meta or tensor.is_quantized
    return tensor.layout == torch.strided and tensor.numel() > 0 and not unusual


def size_of(tensor: Tensor) -> dict[str, Any]:
    """With the root mean square of its largest column, feature or channel."""
    values = first_rows(tensor.detach())
    whole = moments(values)
    found = {"mean": whole.mean, "rms": whole.rms, "min": whole.min, "max": whole.max}
    if whole.mean is None:
        found = dict.fromkeys(found, math.nan)
    column, largest = None, found["rms"]
    if values.ndim > 1 and (axis := feature_axis(values)) is not None:
        table = as_columns(values, axis)
        if len(table) > 1:
            columns = column_moments(table)
            sizes = columns.mean.hypot(columns.std).nan_to_num(0)
            column, largest = int(sizes.argmax()), float(sizes.max())
    return {**found, "column": column, "column_rms": largest}
