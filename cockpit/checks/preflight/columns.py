"""Name the columns of a batch, and read those of a DataFrame without importing pandas."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Unnamed columns beyond this many are taken for the pixels of a flattened image.
WIDEST_TABLE = 48


def checked_names(names: Any) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, (str, bytes)) or not isinstance(names, Iterable):
        raise TypeError(f"feature_names must be a list of names, got {names!r}")
    return [str(name) for name in names]


def named_input(inputs: dict[str, Tensor], names: list[str] | None) -> tuple[str, int] | None:
    """The input that `feature_names` describes, and the axis that holds its features."""
    if names is None or not inputs:
        return None
    for key, tensor in inputs.items():
        for axis in (tensor.ndim - 1, 1):
            if tensor.ndim > 1 and tensor.shape[axis] == len(names):
                return key, axis
        if tensor.shape[1:].numel() == len(names):
            return key, 0
    shapes = " and ".join(str(tuple(tensor.shape[1:])) for tensor in inputs.values())
    raise ValueError(f"there are {len(names)} feature_names, but a sample has the shape {shapes}")


def column_names(key: str, count: int) -> list[str]:
    return [key] if count == 1 else [f"{key}[{index}]" for index in range(count)]


def is_frame(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def as_numbers(column: Any) -> tuple[Tensor, bool]:
    """A Series as float64, with NaN for what is missing, and whether those number categories."""
    if column.dtype.kind in "biuf":
        return torch.tensor(column.to_numpy(dtype="float64", na_value=np.nan)), False
    if column.dtype.kind in "mM":
        return as_numbers((column - column.min()).dt.total_seconds())
    codes = column.astype(str).where(column.notna()).factorize()[0]
    return torch.tensor(np.where(codes < 0, np.nan, codes)), True
