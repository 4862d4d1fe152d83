"""Batches that come again: at once, all the time, or in the same order in each epoch."""

from collections import Counter
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from cockpit.capture.wrappers import instances_of
from cockpit.checks.row_hashes import Hashes
from cockpit.internals import DataLoaderIterator

# Further back than any loader has workers.
_LONG_AGO, _FEWEST_BATCHES, _MOST_COMPARED, _FEWEST_MATCHES = 33, 40, 256, 8
_OF_A_SHUFFLE = ("generator", "seed", "set_epoch", "epoch")


class Repeats:
    """Gets the hashes of each batch that was held, with its number among all."""

    def __init__(self) -> None:
        self._recent: dict[int, Hashes] = {}
        self._numbers: dict[int, int] = {}
        self._lags: Counter[int] = Counter()
        self._shares: dict[int, list[float]] = {1: [], _LONG_AGO: []}
        self._reused = self._count = self._rows = self._distinct = 0
        self._loaders: dict[str, Any] | None = None
        self._reported: Any = None

    def add(self, number: int, hashes: Hashes, is_reused: bool) -> bool:
        """Returns whether it came before.

        Args:
            is_reused: It is the very tensor of the last batch, as when a loop means to repeat it.
        """
        self._count, self._rows = self._count + 1, self._rows or len(hashes)
        if (earlier := self._numbers.get(key := hash(hashes.tobytes()))) is not None:
            self._lags[number - earlier] += 1
        self._numbers[key] = number
        if self._count > _MOST_COMPARED:
            self._recent = {}
            return earlier is not None
        self._recent[number] = distinct = np.unique(hashes)
        self._distinct = max(self._distinct, len(distinct))
        for lag, shares in self._shares.items():
            if (before := self._recent.get(number - lag)) is not None:
                shares.append(len(np.intersect1d(distinct, before, True)) / len(distinct))
                self._reused += is_reused and lag == 1 and shares[-1] == 1
        self._recent.pop(number - _LONG_AGO, None)
        return earlier is not None

    def observe(self, batches: int) -> dict[str, Any] | None:
        """Once enough `batches` have been trained on, and again if a period shows."""
        if batches < _FEWEST_BATCHES or not self._shares[1]:
            return None
        again, later = (float(np.mean(s)) if s else None for s in self._shares.values())
        lags = (lag for lag, times in self._lags.most_common(2) if times >= _FEWEST_MATCHES)
        period = next((lag for lag in lags if lag > 1 and self._distinct >= 4), None)
        if (period, later is None) == self._reported:
            return None
        self._reported, whole = (period, later is None), self._shares[1].count(1.0)
        if self._loaders is None and (period or (again or 0) >= 0.25):
            self._loaders = _loaders(self._rows)
        return {
            "rows": self._rows,
            "distinct": self._distinct,
            "again": again,
            "later": later,
            "reused": self._reused > whole / 2,
            "period": period,
            "loaders": self._loaders or None,
        }


class Replay:
    """Whether a resumed run begins its data again, before it had come to their end.

    Args:
        before: The hashes of the rows that were trained on, from the first.
    """

    def __init__(self, before: Hashes) -> None:
        self._before, self._known = before, np.unique(before)
        self._rows, self._size, self._finds_more = 0, 0, False
        self._batches: int | None = None
        # Where rows have come twice, an epoch was over, and the next may rightly begin.
        self._is_alike = len(self._known) > 0.9 * len(before)

    def add(self, hashes: Hashes) -> None:
        if self._is_alike and self._rows < _FEWEST_MATCHES * len(hashes):
            self._is_alike = np.array_equal(self._before[self._rows :][: len(hashes)], hashes)
            self._rows, self._size = self._rows + len(hashes), len(hashes)
        elif self._is_alike:
            self._finds_more |= np.isin(hashes, self._known).mean() < 0.5

    def observe(self) -> dict[str, Any] | None:
        """Once it is sure. Rows that are new, or a longer loader, show that there were more."""
        if not self._is_alike or not self._size or self._rows < _FEWEST_MATCHES * self._size:
            return None
        if self._batches is None:
            self._batches = _loaders(self._size).get("batches") or 0
        is_longer = (self._batches - 1) * self._size > len(self._before)
        return {"rows": len(self._before)} if self._finds_more or is_longer else None


def _loaders(rows: int) -> dict[str, Any]:
    """What the program's DataLoaders of this batch size were meant to deliver."""
    batched = [
        each
        for each in instances_of(DataLoader)
        if getattr(each, "batch_sampler", None) is not None
    ]
    # A sampler of the user's own need not say how large its batches are.
    loaders = [each for each in batched if getattr(each.batch_sampler, "batch_size", rows) == rows]
    if not loaders:
        return {}
    sized = [
        each
        for each in loaders
        if all(hasattr(part, "__len__") for part in (each.dataset, each.batch_sampler))
    ]
    samplers = {
        len(each): getattr(each.batch_sampler, "sampler", each.batch_sampler) for each in sized
    }
    shuffles = [
        length
        for length, sampler in samplers.items()
        if getattr(sampler, "shuffle", any(hasattr(sampler, name) for name in _OF_A_SHUFFLE))
        is True
    ]
    running = [vars(i).get("_dataset") for i in instances_of(DataLoaderIterator)]
    return {
        "workers": max(loader.num_workers for loader in loaders),
        "batches": min(samplers, default=None) if len(sized) == len(loaders) else None,
        "shuffled": shuffles,
        "is_running": any(loader.dataset is dataset for loader in loaders for dataset in running),
    }
