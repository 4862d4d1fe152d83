"""Collect the examples of many steps, and bring them to the host together."""

from collections.abc import Iterator
from itertools import chain, groupby, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch

from cockpit.checks.batches.batch import Batch
from cockpit.checks.batches.identity import keys_of_ids, row_hashes, with_labels
from cockpit.checks.batches.ledger import Sightings
from cockpit.transfers import Reading


class _Held(NamedTuple):
    step: int
    first_row: int
    ids: list[Any] | None
    # The fields of `ExampleLosses`, and the hashes.
    reading: Reading

    @property
    def kind(self) -> Any:
        return [column is None for column in self.reading.values]


class Gatherer:
    """Nothing waits for an accelerator that is not asked to.

    Attributes:
        rows: How many are held.
    """

    def __init__(self) -> None:
        self.rows = 0
        self._held: list[_Held] = []

    def add(self, step: int, first_row: int, batch: Batch) -> None:
        if (examples := batch.examples) is None:
            return
        size, hashes = len(examples.losses), None
        if batch.ids is None:
            if not (batch.call and batch.inputs and len(batch.inputs[0]) == size):
                return
            hashes = row_hashes(batch.inputs, batch.call.arguments[1].get("attention_mask"))
        elif len(batch.ids) != size:
            return
        self._held.append(_Held(step, first_row, batch.ids, Reading([*examples, hashes])))
        self.rows += size

    def take(self, waits: bool) -> list[Sightings]:
        held = list(takewhile(lambda each: waits or each.reading.has_arrived, self._held))
        self._held, self.rows = self._held[len(held) :], 0
        return [found for _, run in groupby(held, lambda h: h.kind) for found in _joined(list(run))]


def _as_array(tensors: Any) -> Any:
    return None if tensors[0] is None else torch.cat(tensors).numpy()


def _joined(held: list[_Held]) -> Iterator[Sightings]:
    columns = zip(*(each.reading.values for each in held), strict=True)
    losses, margins, labels, rivals, hashes = map(_as_array, columns)
    sizes = [len(each.reading.values[0]) for each in held]
    steps = np.repeat([each.step for each in held], sizes)
    starts = np.cumsum([0, *sizes[:-1]]) - [each.first_row for each in held]
    rows, is_hashed, names = (
        np.arange(len(losses)) - np.repeat(starts, sizes),
        hashes is not None,
        None,
    )
    if is_hashed:
        keys = hashes if labels is None else with_labels(hashes, labels)
    else:
        keys, names = keys_of_ids(list(chain.from_iterable(each.ids or () for each in held)))
    # No target of the others counts, or the run has broken down.
    counts = np.isfinite(losses) & (margins is None or np.isfinite(margins))
    if margins is None:
        margins, labels, rivals = np.full(len(losses), np.nan), *np.full((2, len(losses)), -1)
    if counts.any():
        names = names and [name for name, is_kept in zip(names, counts, strict=True) if is_kept]
        kept = (values[counts] for values in (steps, rows, losses, margins, labels, rivals))
        yield Sightings(keys[counts], names, is_hashed, *kept)
