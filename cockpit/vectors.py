"""Vectors in parameter space, kept as one tensor per parameter."""

import math
from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

_CHUNK = 2**20
_WIDE = (torch.float32, torch.float64)


def wide(tensor: Tensor) -> Tensor:
    """The tensor in at least float32, as every sum needs it."""
    return (
        tensor if tensor.dtype in _WIDE else tensor.to(torch.promote_types(tensor.dtype, _WIDE[0]))
    )


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Inner product in float64, where squares of float32 neither overflow nor vanish."""
    a, b = a.reshape(-1), b.reshape(-1)
    if a.is_cpu and a.dtype == b.dtype == torch.float32:
        # Converting would cost more than the product, and is needed only at the extremes.
        found = _dot_in(torch.float32, a, b).double()
        if 1e-25 < abs(found.item()) < math.inf:
            return found
    return _dot_in(torch.float32 if a.is_mps else torch.float64, a, b)


def _dot_in(dtype: torch.dtype, a: Tensor, b: Tensor) -> Tensor:
    if len(a) <= _CHUNK:
        return a.to(dtype) @ b.to(dtype)
    pairs = zip(a.split(_CHUNK), b.split(_CHUNK), strict=True)
    return torch.stack([x.to(dtype) @ y.to(dtype) for x, y in pairs]).sum()


def floats(scalars: Iterable[Tensor]) -> list[float]:
    """Scalars as Python numbers, with one wait for the device instead of one each."""
    found = list(scalars)
    if len({(scalar.device, scalar.dtype) for scalar in found}) == 1:
        return torch.stack(found).tolist()
    return [scalar.item() for scalar in found]


class Vector(tuple[Tensor, ...]):
    """One tensor per tracked parameter, in the order of the log's header. Do not change them."""

    @cached_property
    def squared_norms(self) -> list[float]:
        return floats(dot(tensor, tensor) for tensor in self)

    @property
    def norms(self) -> list[float]:
        return [square**0.5 for square in self.squared_norms]

    @property
    def squared_norm(self) -> float:
        return sum(self.squared_norms)

    @property
    def norm(self) -> float:
        return self.squared_norm**0.5

    @property
    def size(self) -> int:
        return sum(tensor.numel() for tensor in self)

    def dots(self, other: Iterable[Tensor]) -> list[float]:
        return floats(dot(a, b) for a, b in zip(self, other, strict=True))

    def dot(self, other: Iterable[Tensor]) -> float:
        return sum(self.dots(other))

    def total(self) -> float:
        return sum(floats(tensor.sum() for tensor in self))

    def scaled(self, factor: float) -> "Vector":
        return Vector(tensor * factor for tensor in self)

    def times(self, other: Iterable[Tensor]) -> "Vector":
        return Vector(a * b for a, b in zip(self, other, strict=True))

    def plus(self, other: Iterable[Tensor], factor: float = 1.0) -> "Vector":
        return Vector(wide(a).add(b, alpha=factor) for a, b in zip(self, other, strict=True))

    def zeros(self) -> "Vector":
        return Vector(wide(torch.zeros_like(tensor)) for tensor in self)
