"""The size of a batch of numbers."""

import math
from typing import Any

import torch
from torch import Tensor

from cockpit.vectors import wide

_MOST_VALUES = 2**17


def first_rows(tensor: Tensor, most_values: int = _MOST_VALUES) -> Tensor:
    if tensor.ndim == 0 or tensor.numel() <= most_values:
        return tensor
    return tensor[: max(1, most_values * len(tensor) // tensor.numel())]


def is_plain(tensor: Tensor) -> bool:
    """Whether it holds real numbers in the usual layout."""
    unusual = tensor.is_nested or tensor.is_complex() or tensor.is_meta or tensor.is_quantized
    return tensor.layout == torch.strided and tensor.numel() > 0 and not unusual


def moments(tensor: Tensor) -> dict[str, Any]:
    """A table also gets the root mean square of its largest column."""
    values = wide(first_rows(tensor.detach()))
    mean, square, low, high = torch.stack(
        [values.mean(), values.square().mean(), values.min(), values.max()]
    ).tolist()
    column, largest = None, math.sqrt(square)
    if values.ndim == 2 and len(values) > 1:
        squares = values.square().mean(0)
        column, largest = int(squares.argmax()), math.sqrt(squares.max())
    return {
        "mean": mean,
        "rms": math.sqrt(square),
        "min": low,
        "max": high,
        "column": column,
        "column_rms": largest,
    }
