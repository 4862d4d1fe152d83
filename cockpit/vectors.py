"""Vectors in parameter space, kept as one tensor per parameter."""

import math
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, lru_cache
from itertools import count
from typing import Any

import torch
from torch import Tensor

from cockpit.transfers import Reading, sent

_CHUNK, _ROW = 2**20, 2**10
_SAMPLED = 2**13
_WIDE = (torch.float32, torch.float64)


def wide(tensor: Tensor) -> Tensor:
    """The tensor in at least float32, as every sum needs it."""
    return (
        tensor if tensor.dtype in _WIDE else tensor.to(torch.promote_types(tensor.dtype, _WIDE[0]))
    )


@cache
def widest(device: torch.device) -> torch.dtype:
    """float64, unless the device has none, as Apple's have not."""
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):
        return torch.float32


def dot(a: Tensor, b: Tensor) -> Any:
    """Inner product in float64, where squares of float32 neither overflow nor vanish.

    A number on the CPU, and elsewhere a tensor, so that nothing waits.
    """
    is_a_square, a, b = a is b, a.flatten(), b.flatten()
    if a.is_cpu and a.dtype == b.dtype == torch.float32:
        # Converting would cost more than the product, and is needed only at the extremes.
        found = (a.dot(b) if a.shape[0] <= _CHUNK else _dot_in(torch.float32, a, b)).item()
        if 1e-25 < abs(found) < math.inf or (is_a_square and math.isnan(found)):
            return found
    product = _dot_in(widest(a.device), a, b)
    return product.item() if a.is_cpu else product


def _dot_in(dtype: torch.dtype, a: Tensor, b: Tensor) -> Tensor:
    size = _CHUNK if a.is_cpu else _CHUNK * 4
    if len(a) <= size:
        return a.to(dtype).dot(b.to(dtype))
    pairs = zip(a.split(size), b.split(size), strict=True)
    return torch.stack([x.to(dtype).dot(y.to(dtype)) for x, y in pairs]).sum()


def distances(pairs: Iterable[tuple[Tensor, Tensor]]) -> list[float]:
    """‖a − b‖ for each pair, on the device of `a` and with no temporary of their size."""
    readings = []
    for a, b in pairs:
        size = _CHUNK // 8 if a.is_cpu else _CHUNK * 8
        parts = zip(a.flatten().split(size), b.flatten().split(size), strict=True)
        readings.append(Reading(_length(wide(x) - sent(y, x.device)) for x, y in parts))
    return [math.hypot(*reading.numbers) for reading in readings]


def _length(flat: Tensor) -> Any:
    if flat.is_cpu:
        return dot(flat, flat) ** 0.5
    return torch.linalg.vector_norm(real(flat), dtype=widest(flat.device))


def _exact_squares(tensors: Sequence[Tensor]) -> list[Any]:
    """As `dot` gives them, but on an accelerator with one operation for all."""
    if all(tensor.is_cpu for tensor in tensors) or len({t.device for t in tensors}) > 1:
        return [dot(tensor, tensor) for tensor in tensors]
    return _squares_in(widest(tensors[0].device), list(map(real, tensors)))


def _squares_in(dtype: torch.dtype, tensors: list[Tensor]) -> list[Tensor]:
    lengths: Any = torch._foreach_norm(
        [wide(t) if t.is_mps else t for t in tensors], 2, dtype=dtype
    )
    return list(torch._foreach_mul(lengths, lengths))


def squared_norms(tensors: Sequence[Tensor]) -> list[Any]:
    """Numbers for tensors on the CPU. For others they are tensors, so that nothing waits."""
    values = [real(stored_values(tensor)) for tensor in tensors]
    elsewhere = [v for v in values if not v.is_cpu]
    dtype = torch.float64 if any(v.dtype == torch.float64 for v in elsewhere) else torch.float32
    squares = iter(_squares_in(dtype, elsewhere) if elsewhere else ())
    return [_square(v.reshape(-1)) if v.is_cpu else next(squares) for v in values]


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor. An operation on the whole would wait for the other ranks."""
    return getattr(tensor, "_local_tensor", tensor)


def real(tensor: Tensor) -> Tensor:
    """Without its graph, and with each complex number as two real ones."""
    tensor = local(tensor)
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def stored_values(tensor: Tensor) -> Tensor:
    """As a dense tensor. The zeros that a sparse tensor leaves out are not among them."""
    if (tensor := local(tensor)).is_nested:
        parts = [part.flatten() for part in tensor.unbind()]
        return torch.cat(parts) if parts else torch.empty(0, device="cpu")
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout == torch.strided or tensor.is_mkldnn:
        return tensor.to_dense() if tensor.is_mkldnn else tensor
    return tensor.coalesce().values() if tensor.is_sparse else tensor.values()


def _square(flat: Tensor) -> float:
    """It runs for each tensor at every step. Short rows keep a sum in float32 accurate."""
    parts, size = [flat], flat.shape[0]
    if flat.dtype not in _WIDE and size > _CHUNK // 4:  # Converting makes a copy.
        return sum(map(_square, flat.split(_CHUNK // 4)))
    if size > _ROW * 64:
        whole = size - size % _ROW
        rows = torch.linalg.vector_norm(
            flat[:whole].view(-1, _ROW), dim=1, dtype=wide(flat[:0]).dtype
        )
        parts = [rows.double(), flat[whole:]]
    found = sum(part.dot(part).item() for part in map(wide, parts))
    return found if 1e-25 < found < math.inf else dot(flat, flat)


def norms(tensors: Sequence[Tensor | None]) -> list[float | None]:
    """Of tensors of any layout and dtype."""
    found = iter(floats(squared_norms([tensor for tensor in tensors if tensor is not None])))
    return [None if tensor is None else next(found) ** 0.5 for tensor in tensors]


@lru_cache(maxsize=1024)
def _stride(size: int) -> int:
    """One without a common factor, which would meet the same few columns in every row."""
    return next(s for s in count(math.ceil(size / _SAMPLED) or 1) if math.gcd(s, size) == 1)


def sample_size(size: int) -> int:
    return len(range(0, size, _stride(size)))


def sample(tensor: Tensor) -> Tensor:
    """A copy of evenly spaced elements, in at least float32."""
    flat = real(tensor if tensor.layout == torch.strided else tensor.to_dense()).reshape(-1)
    return wide(flat[:: _stride(len(flat))]).clone()


def floats(scalars: Iterable[Any]) -> list[Any]:
    """With each tensor as a number, for one wait for the device instead of one each."""
    found = list(scalars)
    return Reading(found).numbers if any(isinstance(s, Tensor) for s in found) else found


class Vector(tuple[Tensor, ...]):
    """One tensor per tracked parameter, in the order of the log's header. Do not change them."""

    def like(self, tensors: Iterable[Tensor]) -> "Vector":
        """Another vector, of tensors that are cut among the ranks as these are."""
        return Vector(tensors)

    def part_of(self, wholes: Iterable[Tensor]) -> "Vector":
        """The same from whole tensors, which are equal on all ranks."""
        return Vector(wholes)

    @property
    def outline(self) -> Sequence[Tensor]:
        """Tensors with the shapes, dtypes and devices of the whole ones. Do not read them."""
        return self

    def shared(self) -> "Vector":
        """Itself, from which each rank may now ask for `whole` tensors."""
        return self

    def whole(self, position: int) -> Tensor:
        return self[position]

    def gathered(self) -> "Vector":
        """With all its tensors whole."""
        return self

    def summed(self, numbers: Iterable[Any]) -> list[float]:
        """For each tensor a sum over its elements, from that over those which this rank holds."""
        return floats(numbers)

    def whole_norms(self, norms: list[float]) -> list[float]:
        """The same for norms."""
        return norms

    def flat_dot(self, a: Tensor, b: Tensor) -> Any:
        """The inner product of two vectors like this one, each flattened into one tensor."""
        return dot(a, b)

    @cached_property
    def _squares(self) -> Reading:
        return Reading(_exact_squares(self))

    def expect_norms(self) -> None:
        """On an accelerator they then come with the next wait, and take none of their own."""
        if not all(tensor.is_cpu for tensor in self):
            _ = self._squares

    @cached_property
    def squared_norms(self) -> list[float]:
        return self.summed(self._squares.numbers)

    @property
    def norms(self) -> list[float]:
        return [square**0.5 for square in self.squared_norms]

    @property
    def squared_norm(self) -> float:
        return sum(self.squared_norms)

    @property
    def norm(self) -> float:
        return self.squared_norm**0.5

    @cached_property
    def size(self) -> int:
        return sum(tensor.numel() for tensor in self.outline)

    def dots(self, other: Iterable[Tensor]) -> list[float]:
        return self.summed(dot(a, b) for a, b in zip(self, other, strict=True))

    def dot(self, other: Iterable[Tensor]) -> float:
        return sum(self.dots(other))

    def total(self) -> float:
        return sum(self.summed(tensor.sum() for tensor in self))

    def scaled(self, factor: float) -> "Vector":
        return self.like(tensor * factor for tensor in self)

    def times(self, other: Iterable[Tensor]) -> "Vector":
        return self.like(a * b for a, b in zip(self, other, strict=True))

    def plus(self, other: Iterable[Tensor], factor: float = 1.0) -> "Vector":
        return self.like(wide(a).add(b, alpha=factor) for a, b in zip(self, other, strict=True))

    def zeros(self) -> "Vector":
        return self.like(wide(torch.zeros_like(tensor)) for tensor in self)
