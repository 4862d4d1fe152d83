"""How closely two computations of one gradient must agree."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from cockpit.capture.graph import Node
from cockpit.capture.parameters import local_part
from cockpit.transfers import Reading
from cockpit.vectors import real, wide

HALF_PRECISION = 0.1
_SKETCH_SIZE = 509  # a prime, so that no structure of a weight matrix cancels in the sum


def tolerance(nodes: Iterable[Node]) -> float:
    """Relative error that the graph's least precise operation explains."""
    metadata = [entry for node in nodes for entry in node._input_metadata]
    dtypes = {entry.dtype for entry in metadata}
    if dtypes & {torch.float16, torch.bfloat16}:
        return HALF_PRECISION
    if torch.float32 not in dtypes:
        return 1e-7
    # On a GPU, convolutions round their inputs to TensorFloat-32 by default.
    return 3e-3 if all(entry.device.type == "cpu" for entry in metadata) else 3e-2


def sketch(gradient: Tensor) -> Tensor:
    """A few hundred sums of a gradient's elements. Linear, so the sketches of parts add up."""
    flat = gradient.reshape(-1)
    if (size := flat.shape[0]) <= _SKETCH_SIZE:
        return wide(flat).clone()
    whole = size - size % _SKETCH_SIZE
    rest = wide(flat[whole:])
    folded = flat[:whole].view(-1, _SKETCH_SIZE).sum(0, dtype=rest.dtype)
    folded[: size - whole].add_(rest)
    return folded


class Fingerprint(Reading):
    """Of weights. On an accelerator it is read only when it is compared."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        values = (real(local_part(weight)) for weight in weights if not weight.is_meta)
        super().__init__(_words(part.reshape(-1)).sum() for part in values)

    def matches(self, other: "Fingerprint | None") -> bool:
        return other is not None and self.numbers == other.numbers


def fingerprint(weights: Iterable[Tensor]) -> list[int]:
    """For each tensor, a number that changes when it does: the sum of its bit patterns.

    Integers wrap around and never round, so the smallest change shows, and NaN equals NaN.
    """
    return Fingerprint(weights).numbers


def _words(flat: Tensor) -> Tensor:
    """The same bits as integers, in whose sum the signs and exponents do not just overflow."""
    per_word = 8 // flat.itemsize
    missing = -flat.shape[0] % per_word
    if missing or flat.storage_offset() % per_word or flat.stride(0) != 1:
        flat = torch.cat([flat, flat.new_zeros(missing)])
    return flat.view(torch.int64 if per_word > 1 else torch.int32)


def disagreeing(readings: Mapping[int, Reading], tolerance: float) -> list[int]:
    """From (error, size), the tensors whose error is too large. A gradient that should be zero is
    rounding alone, so each is also allowed a little of the largest one's size."""
    gaps = {i: reading.numbers for i, reading in readings.items()}
    floor = 0.01 * max((size for _, size in gaps.values()), default=0)
    return [i for i, (error, size) in gaps.items() if not error <= tolerance * (size + floor)]


def differing_sketches(
    found: Mapping[int, Tensor], expected: Mapping[int, Tensor], tolerance: float
) -> list[int]:
    gaps = {i: Reading([(found[i] - e).abs().max(), e.abs().max()]) for i, e in expected.items()}
    return disagreeing(gaps, tolerance)
