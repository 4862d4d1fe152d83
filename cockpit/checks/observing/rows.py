"""Recognise examples again: which held-out rows has training seen? Only hashes are kept."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cockpit.checks.observing.moments import first_rows

Hashes = NDArray[np.uint64]

_MOST_TRAINING_ROWS, _MOST_HELD_OUT_ROWS = 2**17, 2**14
# Between two looks, batches are held by reference, and hashed together later.
_HELD_BYTES, _HELD_BATCHES = 2**22, 64
_MOST_COLUMNS = 1024


@lru_cache(maxsize=16)
def _factors(position: int) -> Hashes:
    return np.random.default_rng(position).integers(
        2**64, size=_MOST_COLUMNS, dtype=np.uint64
    ) | np.uint64(1)


def _table(tensor: Tensor) -> Tensor:
    rows = tensor.detach().reshape(len(tensor), -1)
    stride = -(-rows.shape[1] // _MOST_COLUMNS)
    return rows[:, :: stride | 1] if stride > 1 else rows


def hash_rows(tensors: list[Tensor]) -> Hashes:
    """Sums of integers are exact, so a row has one hash whatever its batch, or its zero padding."""
    hashes = np.zeros(len(tensors[0]), np.uint64)
    for position, tensor in enumerate(tensors):
        table = _table(tensor)
        words = table.float().contiguous().view(torch.int32) if table.is_floating_point() else table
        sums = words.cpu().numpy().astype(np.uint64) @ _factors(position)[: table.shape[1]]
        hashes += sums
    return hashes


def _bits(tensor: Tensor) -> float:
    """The columns' entropies, summed: how much it takes for two rows to agree by chance."""
    table = first_rows(_table(tensor), 2**15).float().cpu().numpy()
    counts = (np.unique(column, return_counts=True)[1] / len(table) for column in table.T[:256])
    return float(sum(-(shares * np.log2(shares)).sum() for shares in counts))


class _HeldOut:
    def __init__(self, step: int, first: Tensor) -> None:
        self.step, self.rows = step, 0
        self.bits = _bits(first) if first.is_floating_point() else None
        # By content, so that a second pass over the same loader adds nothing.
        self.batches: dict[bytes, Hashes] = {}


class Rows:
    def __init__(self) -> None:
        self._held: list[tuple[list[Tensor], int]] = []
        self._held_bytes = 0
        self._training: list[Hashes] = []
        self._hashed = self._trained_on = self._last_size = 0
        self._phases: dict[str, _HeldOut] = {}
        self._reported: dict[str, Any] = {}
        self._batches: set[bytes] = set()
        self.changed = False

    @property
    def has_room(self) -> bool:
        waiting = self._held_bytes < _HELD_BYTES and len(self._held) < _HELD_BATCHES
        return waiting and self._hashed < _MOST_TRAINING_ROWS

    def trained_on(self, tensors: list[Tensor] | None) -> None:
        """None for a batch that there is no room for."""
        if tensors:
            self._last_size = len(tensors[0])
            self._held.append(([tensor.detach() for tensor in tensors], tensors[0]._version))
            self._held_bytes += sum(tensor.nbytes for tensor in tensors)
        self._trained_on += self._last_size

    def held_out(self, step: int, phase: str, tensors: list[Tensor]) -> None:
        """Only the first evaluation of each phase is read."""
        if phase not in self._phases:
            self._phases[phase] = _HeldOut(step, tensors[0])
        known = self._phases[phase]
        if known.step == step and known.rows < _MOST_HELD_OUT_ROWS:
            hashes = hash_rows(tensors)
            known.batches[hashes.tobytes()] = hashes
            known.rows += len(hashes)
            self.changed = True

    def hash_held(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        for tensors, version in held:
            # A buffer that was filled again may now hold anything.
            if tensors[0]._version == version:
                self._training.append(hashes := hash_rows(tensors))
                self._hashed += len(hashes)
                self.changed = True
                if len(self._batches) < 2:
                    self._batches.add(hashes.tobytes())

    def overlap(self) -> dict[str, Any] | None:
        """By phase, if it differs from the last report."""
        if not (self.changed and self._phases and self._training):
            return None
        self.changed = False
        self._training = [np.concatenate(self._training)]
        trained, times = np.unique(self._training[0], return_counts=True)
        # The chance that a training row is among those hashed: by their share, or by Good-Turing.
        coverage = max(self._hashed / self._trained_on, 1 - (times == 1).sum() / self._hashed)
        found = {}
        for phase, known in self._phases.items():
            rows, repeats = np.unique(
                np.concatenate(list(known.batches.values())), return_counts=True
            )
            places = np.searchsorted(trained, rows).clip(max=len(trained) - 1)
            found[phase] = {
                "rows": int(repeats.sum()),
                "distinct": len(rows),
                "equal_pairs": int((repeats * (repeats - 1) // 2).sum()),
                "shared": int((trained[places] == rows).sum()),
                "training_rows": len(trained),
                "coverage": round(min(float(coverage), 1.0), 2),
                "bits": known.bits,
                # As on a graph, where masks in the loss make the split.
                "one_batch": len(self._batches) == 1 and self._batches == set(known.batches),
            }
        found, self._reported = None if found == self._reported else found, found  # type: ignore[assignment]
        return found

    def state_dict(self) -> dict[str, Any]:
        self.hash_held()
        hashes = np.concatenate([np.zeros(0, np.uint64), *self._training])
        return {"hashes": torch.from_numpy(hashes.view(np.int64)), "trained_on": self._trained_on}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        hashes = state["hashes"].cpu().numpy().view(np.uint64)
        self._held, self._held_bytes = [], 0
        self._training = [hashes] if len(hashes) else []
        self._hashed, self._trained_on = len(hashes), state["trained_on"]
        self._reported, self.changed = {}, True
