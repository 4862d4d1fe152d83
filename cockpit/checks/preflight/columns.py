"""Name the columns of a batch."""

from collections.abc import Iterable
from typing import Any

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
