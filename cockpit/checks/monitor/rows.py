"""Recognise examples again: which held-out rows has training seen? Only hashes are kept."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cockpit.checks.monitor.inputs import batch_tensors

Hashes = NDArray[np.uint64]

_MOST_TRAINING_ROWS, _MOST_HELD_OUT_ROWS = 2**17, 2**14
_HELD_BYTES, _HELD_BATCHES = 2**22, 64
_MOST_COLUMNS, _ROWS_FOR_BITS = 1024, 128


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


def version_of(value: Any) -> int | None:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


class _HeldOut:
    def __init__(self, step: int) -> None:
        self.step, self.rows = step, 0
        # By content, so that a second pass over the same loader adds nothing.
        self.batches: dict[bytes, Hashes] = {}
        self.has_floats = False
        self._first_rows: list[NDArray[np.float32]] = []
        self._bits: float | None = None

    def add(self, tensors: list[Tensor]) -> None:
        if self.rows < _ROWS_FOR_BITS:
            self.has_floats, self._bits = tensors[0].is_floating_point(), None
            table = _table(tensors[0][:_ROWS_FOR_BITS])
            self._first_rows.append(
                table[:, :: 1 + table.shape[1] // 256].float().cpu().numpy().copy()
            )
        hashes = hash_rows(tensors)
        self.batches[hashes.tobytes()] = hashes
        self.rows += len(hashes)

    def bits(self) -> float:
        """The columns' entropies, summed: how much it takes for two rows to agree by chance."""
        if self._bits is None:
            width = min(part.shape[1] for part in self._first_rows)
            table = np.concatenate([part[:, :width] for part in self._first_rows])
            shares = (np.unique(column, return_counts=True)[1] / len(table) for column in table.T)
            self._bits = float(sum(-(share * np.log2(share)).sum() for share in shares))
        return self._bits


class Rows:
    """Training batches are held by reference between two looks, and hashed together.

    Attributes:
        held: The arguments and keywords of each, its first argument, and that one's version.
        room: How many may be held.
        batches: How many were trained on since the last look.
    """

    def __init__(self) -> None:
        self.held: list[tuple[Any, Any, Any, int | None]] = []
        self.room, self.batches = 1, 0
        self.changed, self.evaluated_at = False, 0
        self._training: list[Hashes] = []
        self._hashed = self._trained_on = 0
        self._phases: dict[str, _HeldOut] = {}
        self._reported: dict[str, Any] = {}
        self._first_batches: set[bytes] = set()

    def held_out(self, step: int, phase: str, tensors: list[Tensor]) -> None:
        """Only the first evaluation of each phase is read."""
        if phase not in self._phases:
            self._phases[phase] = _HeldOut(step)
        known = self._phases[phase]
        if known.step == step and known.rows < _MOST_HELD_OUT_ROWS:
            known.add(tensors)
            self.changed, self.evaluated_at = True, step

    def hash_held(self) -> None:
        held, batches = self.held, self.batches
        self.held, self.batches, self.room = [], 0, 1
        rows = size = 0
        for args, kwargs, first, version in held:
            tensors = batch_tensors(args, kwargs)
            # A buffer that was filled again may now hold anything.
            if tensors and version_of(first) == version:
                self._training.append(hashes := hash_rows(tensors))
                rows, size = rows + len(hashes), max(size, sum(t.nbytes for t in tensors))
                if len(self._first_batches) < 2:
                    self._first_batches.add(hashes.tobytes())
        if rows:
            self._hashed, self.changed = self._hashed + rows, True
            self._trained_on += rows * max(batches, len(held)) // len(held)
            self.room = min(_HELD_BATCHES, max(1, _HELD_BYTES // size))
        if self._hashed >= _MOST_TRAINING_ROWS:
            self.room = 0

    def overlap(self) -> dict[str, Any]:
        """The observations that differ from the last ones."""
        if not (self.changed and self._phases and self._training):
            return {}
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
            found[f"overlap_{phase}"] = {
                "rows": int(repeats.sum()),
                "distinct": len(rows),
                "equal_pairs": int((repeats * (repeats - 1) // 2).sum()),
                "shared": int((trained[places] == rows).sum()),
                "training_rows": len(trained),
                "coverage": round(min(float(coverage), 1.0), 2),
                # Tokens depend on each other far more than their columns' entropies say.
                "bits": known.bits() if known.has_floats or repeats.max() == 1 else None,
                # As on a graph, where masks in the loss make the split.
                "one_batch": len(self._first_batches) == 1
                and self._first_batches == set(known.batches),
            }
        new = {key: record for key, record in found.items() if record != self._reported.get(key)}
        self._reported = found
        return new

    def state_dict(self) -> dict[str, Any]:
        self.hash_held()
        hashes = np.concatenate([np.zeros(0, np.uint64), *self._training])
        return {"hashes": torch.from_numpy(hashes.view(np.int64)), "trained_on": self._trained_on}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        hashes = state["hashes"].cpu().numpy().view(np.uint64)
        self.held, self.batches = [], 0
        self._training = [hashes] if len(hashes) else []
        self._hashed, self._trained_on = len(hashes), state["trained_on"]
        self._reported, self.changed = {}, True
