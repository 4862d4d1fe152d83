"""Read a loader once, leave it as it was, and name the columns of its batches."""

import io
import random
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, default_collate

from cockpit.capture.reachable import Reachable, is_a, is_foreign
from cockpit.capture.sandbox import Sandbox
from cockpit.capture.snapshot import Snapshot
from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.checks.preflight.layout import BatchLayout
from cockpit.errors import CockpitWarning, Skip, reason_of
from cockpit.internals import DataLoaderIterator

_MOST_BYTES = 2**28
_MOST_SECONDS = 10.0
_MOST_BATCHES = 4096
_WITHOUT_LENGTH = 256
_FROM_AN_ITERATOR = 64
_COPIED_VALUES = 2**25
# A longer container is data, and its items are not looked into.
_SEARCH: dict[str, Any] = {"unnamed": True, "longest": 64}


@dataclass
class Sample:
    """The first batches of a loader.

    Attributes:
        is_complete: Whether they are all of its batches.
        taken: Those that the loader will not yield again.
        failure: Why reading ended early, if it did.
    """

    name: str
    loader: Any
    batches: list[Any] = field(default_factory=list)
    is_complete: bool = False
    taken: list[Any] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failure: str = ""

    @property
    def first(self) -> Any:
        if not self.batches:
            raise Skip(self.failure)
        return self.batches[0]

    @property
    def share_read(self) -> float:
        """Of one epoch. 1 if its length is not known."""
        return min(len(self.batches) / (_length(self.loader) or 1), 1.0)

    def mixed(self) -> list[Any]:
        """The batches in a fixed random order, so that a few stand for all of a sorted data set."""
        return random.Random(0).sample(self.batches, len(self.batches))

    def batch_axis(self, layout: BatchLayout) -> int | None:
        """0, or 1 for time-first sequences. None where nothing tells the two apart."""
        shapes = [tensor.shape for tensor in layout.input_tensors(self.first).values()]
        shape = max(shapes, key=len, default=())
        if len(shape) < 2 or getattr(self.loader, "collate_fn", None) is default_collate:
            return 0
        if shape[0] == shape[1]:
            return None
        sizes = [getattr(self.loader, "batch_size", None)]
        for target in layout.target_tensors(self.first).values():
            if target.ndim == 1 or (target.ndim == 2 and target.shape != shape[:2]):
                sizes.append(len(target))
        return next((axis for size in sizes for axis in (0, 1) if shape[axis] == size), None)

    def rows(self, layout: BatchLayout, role: str) -> dict[str, Tensor]:
        """Each input or each target over the batches that agree in shape, one row a sample."""
        pick = layout.input_tensors if role == "input" else layout.target_tensors
        axis, found = self.batch_axis(layout), dict[str, list[Tensor]]()
        for batch in self.batches:
            for name, tensor in pick(batch).items():
                if tensor.ndim and not tensor.is_meta:
                    found.setdefault(name, []).append(rows_first(tensor, axis).cpu())
        return {name: _joined(parts) for name, parts in found.items()}


def rows_first(tensor: Tensor, axis: int | None) -> Tensor:
    return tensor.transpose(0, 1) if axis == 1 and tensor.ndim > 1 else tensor


def repeated(batches: list[Any], count: int) -> list[Any]:
    return list(islice(cycle(batches), count))


def check_loader(loader: Any, name: str) -> None:
    wanted = f"{name} must yield batches, as a DataLoader or a list of batches does"
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise TypeError(f"{wanted}; wrap this {type(loader).__name__} in a DataLoader")
    is_iterable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
    if not is_iterable or isinstance(loader, (str, bytes, Mapping)) or hasattr(loader, "shape"):
        raise TypeError(f"{wanted}, got {type(loader).__name__}")
    if isinstance(loader, (list, tuple)) and all(isinstance(item, Tensor) for item in loader):
        kinds = {(item.ndim, item.dtype) for item in loader}
        if len(kinds) > 1 or (isinstance(loader, tuple) and len(loader) == 2):
            raise TypeError(f"{wanted}; this looks like one batch, so pass [batch]")
    if _length(loader) == 0:
        raise ValueError(f"{name} has no batches")


def read(loader: Any, name: str) -> Sample:
    """As much of one epoch as fits the limits of time and memory."""
    sample = Sample(name, loader)
    is_one_shot = _cannot_rewind(loader)
    roots = [] if is_one_shot else [loader]
    snapshot = Snapshot(roots, _COPIED_VALUES, **_SEARCH)
    sandbox = Sandbox(snapshot, user_hooks=True, on_request=True, trains=True)
    with warnings.catch_warnings(), torch.inference_mode(False), sandbox:
        # A larger array is handed to the loader read-only, of which PyTorch would warn.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        # Persistent workers would be reset, in the middle of the user's epoch perhaps.
        for place, state in snapshot.places.values():
            if isinstance(state, dict) and is_a(state.get("_iterator"), DataLoaderIterator):
                place.owner["_iterator"] = None
        held = _iterators_in(roots)
        most = _FROM_AN_ITERATOR if is_one_shot or held else _WITHOUT_LENGTH
        try:
            _fill(sample, most if _length(loader) is None else _MOST_BATCHES, is_one_shot)
        except Exception as error:
            sample.failure = f"batch {len(sample.batches)} of {name} raised {reason_of(error)}"
        still_held = set(map(id, _iterators_in(roots)))
    if sample.is_complete and not sample.batches:
        raise ValueError(f"{name} has no batches" + "; is it used up?" * is_one_shot)
    if sample.batches and not tensors_in(sample.first):
        sample.failure = f"the batches of {name} hold no tensors"
        sample.batches = []
    if is_one_shot:
        _say(
            sample,
            f"{name} is an iterator, and has lost {len(sample.taken)} batches. They are "
            f"in the result's taken[{name!r}]: chain them in front, or pass a DataLoader",
        )
    elif any(id(value) in still_held for value in held):
        _say(
            sample,
            f"{name} draws on an iterator that cannot be rewound, and may have lost "
            f"{len(sample.batches)} batches. Build it anew before training",
        )
    return sample


def _cannot_rewind(value: Any) -> bool:
    """Whether this is an iterator that hides its position."""
    return is_a(value, Iterator) and not is_a(value, io.IOBase) and is_foreign(type(value))


def _iterators_in(roots: list[Any]) -> list[Any]:
    return list(filter(_cannot_rewind, Reachable(roots, **_SEARCH).leaves.values()))


def _fill(sample: Sample, most: int, is_one_shot: bool) -> None:
    size, deadline = 0, None
    for batch in sample.loader:
        if is_one_shot:
            sample.taken.append(batch)
        # A loader may reuse its buffers.
        sample.batches.append(map_tensors(batch, lambda tensor: tensor.detach().clone()))
        size += sum(t.numel() * t.element_size() for t in tensors_in(batch))
        deadline = deadline or time.monotonic() + _MOST_SECONDS  # Workers take time to start.
        if len(sample.batches) >= most or size > _MOST_BYTES or time.monotonic() > deadline:
            sample.is_complete = len(sample.batches) == _length(sample.loader)
            return
    sample.is_complete = True


def _say(sample: Sample, note: str) -> None:
    sample.notes.append(f"{note}.")
    warnings.warn(sample.notes[-1], CockpitWarning, stacklevel=5)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _joined(parts: list[Tensor]) -> Tensor:
    """Batches that are padded to different lengths are cut to the shortest."""
    parts = [part for part in parts if part.ndim == parts[0].ndim]
    shortest = [min(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    return torch.cat([part[(slice(None), *map(slice, shortest))] for part in parts])


# Unnamed columns beyond this many are taken for the pixels of a flattened image.
WIDEST_TABLE = 48


def checked_names(names: Any) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, (str, bytes)) or not isinstance(names, Iterable):
        raise TypeError(f"feature_names must be a list of names, got {names!r}")
    return [str(name) for name in names]


def named_input(inputs: dict[str, Tensor], names: list[str] | None) -> tuple[str, int] | None:
    """The input that `feature_names` describes, and the axis that holds its features."""
    if names is None or not inputs:
        return None
    for key, tensor in inputs.items():
        for axis in (tensor.ndim - 1, 1):
            if tensor.ndim > 1 and tensor.shape[axis] == len(names):
                return key, axis
        if tensor.shape[1:].numel() == len(names):
            return key, 0
    shapes = " and ".join(str(tuple(tensor.shape[1:])) for tensor in inputs.values())
    raise ValueError(f"there are {len(names)} feature_names, but a sample has the shape {shapes}")


def column_names(key: str, count: int) -> list[str]:
    return [key] if count == 1 else [f"{key}[{index}]" for index in range(count)]


def is_frame(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def as_numbers(column: Any) -> tuple[Tensor, bool]:
    """A Series as float64, with NaN for what is missing, and whether those number categories."""
    if column.dtype.kind in "biuf":
        return torch.tensor(column.to_numpy(dtype="float64", na_value=np.nan)), False
    if column.dtype.kind in "mM":
        return as_numbers((column - column.min()).dt.total_seconds())
    codes = column.astype(str).where(column.notna()).factorize()[0]
    return torch.tensor(np.where(codes < 0, np.nan, codes)), True
