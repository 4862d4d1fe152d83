"""Batches that come again: at once, all the time, or in the same order in each epoch."""

from collections import Counter
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, dataloader

from cockpit.capture.wrappers import instances_of
from cockpit.checks.row_hashes import Hashes

# Further back than any loader has workers.
_LONG_AGO, _FEWEST_BATCHES, _MOST_COMPARED, _FEWEST_MATCHES = 33, 40, 256, 8
_OF_A_SHUFFLE = ("generator", "seed", "set_epoch")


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


def _loaders(rows: int) -> dict[str, Any]:
    """What the program's DataLoaders of this batch size were meant to deliver."""
    loaders = [
        loader
        for loader in instances_of(DataLoader)
        if getattr(getattr(loader, "batch_sampler", None), "batch_size", None) == rows
    ]
    if not loaders:
        return {}
    sized = [loader for loader in loaders if hasattr(loader.dataset, "__len__")]
    samplers = {len(loader): getattr(loader.batch_sampler, "sampler", None) for loader in sized}
    shuffles = [
        length
        for length, sampler in samplers.items()
        if getattr(sampler, "shuffle", any(hasattr(sampler, name) for name in _OF_A_SHUFFLE))
        is True
    ]
    running = [vars(i).get("_dataset") for i in instances_of(dataloader._BaseDataLoaderIter)]
    return {
        "workers": max(loader.num_workers for loader in loaders),
        "batches": min(samplers, default=None) if len(sized) == len(loaders) else None,
        "shuffled": shuffles,
        "is_running": any(loader.dataset is dataset for loader in loaders for dataset in running),
    }
