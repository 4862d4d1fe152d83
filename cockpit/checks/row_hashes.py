"""Recognise examples again by their hashes, and count those that two sets share."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cockpit.transfers import sent

Hashes = NDArray[np.uint64]
_MOST_COLUMNS = 1024


@lru_cache(maxsize=16)
def _factors(position: int, count: int) -> Hashes:
    """A longer list starts with the shorter one. Saved hashes depend on these numbers."""
    generator = np.random.default_rng(position)
    return generator.integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)


def _table(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(len(tensor), tensor.shape[1:].numel())


def some_columns(tensor: Tensor, most: int) -> Tensor:
    """Its rows as a table, with evenly spread columns."""
    rows = _table(tensor)
    stride = -(-rows.shape[1] // most)
    return rows[:, :: stride | 1] if stride > 1 else rows


def hash_rows(tensors: list[Tensor]) -> Hashes:
    """Sums of integers are exact, so a row has one hash whatever its batch, or its zero padding."""
    hashes = np.zeros(len(tensors[0]), np.uint64)
    for position, tensor in enumerate(tensors):
        words, factors = _words_and_factors(position, tensor)
        hashes += words.cpu().numpy().astype(np.uint64) @ factors
    return hashes


def _words_and_factors(position: int, tensor: Tensor) -> tuple[Tensor, Hashes]:
    table = _table(tensor)
    words = table.float().contiguous().view(torch.int32) if table.is_floating_point() else table
    return words, _factors(position, 1 << table.shape[1].bit_length())[: table.shape[1]]


@lru_cache(maxsize=16)
def _factors_on(device: torch.device, position: int) -> Tensor:
    factors = torch.from_numpy(_factors(position, _MOST_COLUMNS).view(np.int64))
    return sent(factors, device)


def hash_batch_in_place(tensors: list[Tensor]) -> Tensor:
    """The bits of `hash_batch` as int64 on the tensors' device, so that nothing waits for it."""
    if tensors[0].is_cpu:
        return torch.from_numpy(hash_batch(tensors).view(np.int64))
    parts = []
    for position, tensor in enumerate(tensors):
        words = _words_and_factors(position, some_columns(tensor, _MOST_COLUMNS))[0]
        factors = _factors_on(words.device, position)[: words.shape[1]]
        parts.append(sent((words * factors).sum(1), tensors[0].device))
    return sum(parts[1:], parts[0])


def hash_batch(tensors: list[Tensor]) -> Hashes:
    """Training has no time for every column of a wide row."""
    return hash_rows([some_columns(tensor, _MOST_COLUMNS) for tensor in tensors])


def entropy(rows: Tensor) -> float:
    """Bits a row if its columns were independent, from up to 512 rows and 256 columns."""
    rows = _table(rows[:: 1 + len(rows) // 512])
    table = rows[:, :: 1 + rows.shape[1] // 256].cpu().double().numpy()
    shares = (np.unique(column, return_counts=True)[1] / len(table) for column in table.T)
    return float(sum(-(share * np.log2(share)).sum() for share in shares))


def overlap(
    training: Hashes, held_out: Hashes, share_hashed: float, bits: float, has_floats: bool
) -> dict[str, Any]:
    """What `leaked_share` judges. `share_hashed` is that of the training rows."""
    trained, times = np.unique(training, return_counts=True)
    rows, repeats = np.unique(held_out, return_counts=True)
    places = np.searchsorted(trained, rows).clip(max=len(trained) - 1)
    # The chance that the next training row is known already (Good, 1953).
    repeated = float(1 - (times == 1).sum() / len(training))
    return {
        "rows": len(held_out),
        "distinct": len(rows),
        "equal_pairs": int((repeats * (repeats - 1) // 2).sum()),
        "shared": int((trained[places] == rows).sum()),
        "training_rows": len(trained),
        "repeated": round(repeated, 2),
        "coverage": round(min(max(share_hashed, repeated), 1.0), 2),
        # Tokens depend on each other far more than their columns' entropies say.
        "bits": bits if has_floats or repeats.max() == 1 else None,
    }
