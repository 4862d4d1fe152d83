"""Hand freed memory back to the system between the passes over a large model."""

import ctypes
from collections.abc import Callable
from functools import cache

from cockpit.vectors import Vector

# For a smaller model, touching the pages again would cost more time than the memory is worth.
_LARGE_MODEL = 2**25


@cache
def _malloc_trim() -> Callable[[int], int] | None:
    try:
        return ctypes.CDLL(None).malloc_trim
    except (OSError, AttributeError, TypeError):
        return None  # not glibc


def release_free_memory(weights: Vector) -> None:
    """glibc keeps the holes that small tensors leave, and large tensors cannot use them."""
    large = sum(weight.numel() for weight in weights if weight.is_cpu) >= _LARGE_MODEL
    if large and (trim := _malloc_trim()) is not None:
        trim(0)
