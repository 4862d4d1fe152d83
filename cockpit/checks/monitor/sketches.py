"""What is kept of some rows to recognise them again when they are shifted, noisy or rescaled."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cockpit.checks.relation import distances
from cockpit.checks.row_hashes import Hashes, hash_rows, some_columns
from cockpit.checks.sequences import as_tokens

_COLUMNS, _MOST_STEPS, _BATCHES_STEPPED = 128, 2**15, 8
# A near copy is this much closer than the neighbours, which in turn lie at much the same distance.
# The second holds only in many dimensions. In few, close pairs come by chance.
_NEAR, _NEIGHBOUR, _FAR_NEIGHBOUR, _EVEN = 0.35, 12, 48, 0.7


class Sketch:
    """Some columns of some rows of floats.

    Args:
        most: How many rows to keep.
        thins: Keep an even share of all that come, and not the first.
    """

    def __init__(self, most: int, thins: bool) -> None:
        self.rows, self._most, self._thins, self._stride = 0, most, thins, 1
        self._parts: list[Tensor] = []
        self._shape: torch.Size | None = None
        self._hashes: set[int] = set()
        self._steps: list[float] = []  # mean squares of the changes along the second axis
        self._sums = torch.zeros(3, dtype=torch.float64, device="cpu")

    def add(self, inputs: Tensor) -> None:
        if not inputs.is_floating_point() or (self.rows >= self._most and not self._thins):
            return
        rows = some_columns(inputs[:: self._stride][: self._most], _COLUMNS).cpu().float()
        rows = rows[rows.isfinite().all(1)]
        self._sums += torch.tensor(
            [rows.numel(), rows.double().sum(), rows.double().square().sum()], device="cpu"
        )
        if inputs.ndim in (2, 3) and inputs.shape[1] >= 4 and len(self._steps) < _BATCHES_STEPPED:
            steps = inputs[:_COLUMNS, :_COLUMNS].detach().float().diff(dim=1)
            self._steps.append(float(steps.nan_to_num(0, 0, 0).square().mean()))
        if inputs.shape[1:] != (self._shape or inputs.shape[1:]):
            self.rows += len(rows) * (not self._thins)
            return
        self._shape = inputs.shape[1:]
        places = {value: place for place, value in enumerate(hash_rows([rows]).tolist())}
        self._parts.append(rows[[p for value, p in places.items() if value not in self._hashes]])
        self._hashes.update(places)
        self.rows += len(self._parts[-1])
        if self._thins and self.rows > self._most:
            self._parts, self._stride = [self.table()[::2].clone()], 2 * self._stride
            self.rows = len(self._parts[0])

    def table(self) -> Tensor:
        self._parts = [torch.cat(self._parts)] if self._parts else []
        return self._parts[0] if self._parts else torch.zeros(0, 0, device="cpu")

    def moments(self) -> list[float]:
        """The mean and the deviation of all values."""
        count, total, squares = self._sums.tolist()
        return [total / count, math.sqrt(max(squares / count - (total / count) ** 2, 0))]

    def compared_with(self, held_out: "Sketch") -> dict[str, Any]:
        ours, theirs = self.table(), held_out.table()
        if min(len(ours), len(theirs)) < 16:
            return {}
        found: dict[str, Any] = {
            "moments": {"training": self.moments(), "held_out": held_out.moments()}
        }
        if self._steps and held_out._steps:
            found["steps"] = [float(np.mean(each._steps)) ** 0.5 for each in (self, held_out)]
        if self._shape != held_out._shape:
            return found
        # Beyond what the two samples differ by anyway.
        variance = ours.var(0) + 0.1 * ours.var(0).mean()
        chance = ours.var(0) / len(ours) + theirs.var(0) / len(theirs)
        shift = ((ours.mean(0) - theirs.mean(0)).square() - chance) / variance
        found["column_shift"] = float(shift.mean().clamp(min=0).sqrt())
        if len(ours) >= 2 * _FAR_NEIGHBOUR:
            parts = (distances(part, ours) for part in theirs[:512].split(128))
            gaps = torch.cat([part.topk(_FAR_NEIGHBOUR, largest=False).values for part in parts])
            nearest, neighbour, far = gaps[:, 0], gaps[:, _NEIGHBOUR - 1], gaps[:, -1]
            # Exact copies are counted by their hashes.
            is_near = (0.01 * neighbour < nearest) & (nearest < _NEAR * neighbour)
            # Sparse rows have little but their zeros in these columns.
            is_near &= (theirs[:512] != theirs[:512].mode(1, keepdim=True).values).sum(1) >= 8
            found["near"] = float((is_near & (neighbour > _EVEN * far)).float().mean())
        return found


def _steps(inputs: Tensor) -> Tensor | None:
    """A row of floats may be a series too."""
    if inputs.ndim == 2 and inputs.is_floating_point():
        return inputs.detach().float().contiguous().view(torch.int32).cpu()
    return as_tokens(inputs) if inputs.ndim > 1 else None


class Openings:
    """The hash of each training sequence's first steps. A shifted copy holds them further in."""

    def __init__(self) -> None:
        self.length: int | None = None
        self._hashes: list[Hashes] = []

    def add(self, inputs: Tensor) -> None:
        if inputs.ndim not in (2, 3):
            return
        if self.length is None:
            half, is_float = inputs.shape[1] // 2, inputs.is_floating_point()
            # Tokens say less than numbers, and a language repeats its phrases.
            length = min(half, 8) if is_float else min(inputs.shape[1], max(half, 24), 48)
            self.length = length if length >= (4 if is_float else 16) else 0
        fits = 0 < self.length <= inputs.shape[1]
        if fits and (steps := _steps(inputs[:, : self.length])) is not None:
            self._hashes.append(hash_rows([steps]))

    def found_in(self, held_out: "Stream") -> dict[str, Any]:
        if not (self.length and self._hashes and held_out.rows):
            return {}
        self._hashes = [np.unique(np.concatenate(self._hashes))]
        windows, rows = held_out.windows(self.length)
        hits = np.unique(rows[np.isin(windows, self._hashes[0])])
        return {"shifted": len(hits) / held_out.rows, "window": self.length}


class Stream:
    """The first held-out sequences, each batch joined into one, as its rows were cut from one."""

    def __init__(self) -> None:
        self.rows, self._batches, self._has_floats = 0, list[Tensor](), False
        self._windows: tuple[Hashes, Any] | None = None

    def add(self, inputs: Tensor) -> None:
        room = _MOST_STEPS - sum(batch.numel() for batch in self._batches)
        rows = room // inputs.shape[1] if inputs.ndim in (2, 3) else 0
        if rows and (steps := _steps(inputs[:rows])) is not None:
            self._batches.append(steps.clone())
            self.rows, self._windows = self.rows + len(steps), None
            self._has_floats = inputs.is_floating_point()

    def windows(self, length: int) -> tuple[Hashes, Any]:
        """The hashes of those that tell something and start inside a row, and that row's number."""
        if self._windows is None:
            hashes, rows, done = [np.zeros(0, np.uint64)], [np.zeros(0, int)], 0
            for batch in (batch for batch in self._batches if batch.numel() >= length):
                windows = batch.flatten().unfold(0, length, 1)
                starts = torch.arange(len(windows), device="cpu")
                changes = (windows.diff() != 0).sum(1) + 1
                is_varied = changes >= (length if self._has_floats else length // 2)
                chosen = is_varied & (starts % batch.shape[1] > 0)
                hashes.append(hash_rows([windows[chosen]]))
                rows.append((done + starts[chosen] // batch.shape[1]).numpy())
                done += len(batch)
            joined, numbers = np.concatenate(hashes), np.concatenate(rows)
            # What recurs within the held-out text is a template, or a task with few patterns.
            _, places, times = np.unique(joined, return_inverse=True, return_counts=True)
            is_rare = (times[places] == 1) | self._has_floats
            self._windows = joined[is_rare], numbers[is_rare]
        return self._windows
