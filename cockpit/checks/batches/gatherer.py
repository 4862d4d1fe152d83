"""Collect the examples of many steps, and bring them to the host together."""

from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cockpit.capture.example_losses import ExampleLosses
from cockpit.checks.batches.batch import Batch
from cockpit.checks.batches.identity import keys_of_ids, row_hashes, with_labels
from cockpit.checks.batches.ledger import Sightings


class _Held(NamedTuple):
    step: int
    first_row: int
    ids: list[Any] | None
    hashes: Tensor | None
    examples: ExampleLosses

    @property
    def kind(self) -> Any:
        losses = self.examples.losses
        return self.ids is None, self.examples.margins is None, losses.device, losses.dtype


class Gatherer:
    """Nothing waits for an accelerator until `take`.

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
        self._held.append(_Held(step, first_row, batch.ids, hashes, examples))
        self.rows += size

    def take(self) -> list[Sightings]:
        held, self._held, self.rows = self._held, [], 0
        return [found for _, run in groupby(held, lambda h: h.kind) for found in _joined(list(run))]


def _on_the_host(tensors: list[Any]) -> Any:
    return None if tensors[0] is None else torch.cat(tensors).cpu().numpy()


def _joined(held: list[_Held]) -> Iterator[Sightings]:
    columns = zip(*((*each.examples, each.hashes) for each in held), strict=True)
    losses, margins, labels, rivals, hashes = (_on_the_host(list(column)) for column in columns)
    sizes = [len(each.examples.losses) for each in held]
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
