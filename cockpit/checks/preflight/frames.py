"""Read pandas objects without importing pandas."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor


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
