"""Validation examples that the model also trains on."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from cockpit.checks.preflight.layout import BatchLayout
from cockpit.checks.preflight.result import Result, add_finding, attempt
from cockpit.checks.preflight.sample import Sample, as_numbers, is_frame, rows_first
from cockpit.checks.preflight.subject import ABSENT, Subject
from cockpit.checks.row_hashes import Hashes, entropy, hash_rows, overlap
from cockpit.diagnosis.thresholds import LEAKED_SHARE, leaked_share
from cockpit.errors import Skip
from cockpit.text import counted


def check_data_leakage(train_loader: Iterable[Any], valid_loader: Iterable[Any]) -> Result:
    """Count the validation examples whose inputs are among the training examples too.

    Repeats that are as common within the training data, as with few possible inputs, are natural.

    Args:
        train_loader: A loader, as for `preflight`, or a pandas DataFrame.
        valid_loader: Another of the same kind. DataFrames are compared on their common columns.
    """
    result = Result("data_leakage")
    if is_frame(train_loader) != is_frame(valid_loader):
        raise TypeError("train_loader and valid_loader must be two loaders or two DataFrames")
    if is_frame(train_loader):
        return attempt(result, _compare, *_frame_rows(train_loader, valid_loader), 1.0)
    if valid_loader is None:
        raise TypeError("valid_loader must yield batches, got None")
    return Subject(ABSENT, None, train_loader, ABSENT, valid_loader).run(result, data_leakage)


def data_leakage(subject: Subject, result: Result) -> None:
    train, valid, layout = subject.train, subject.valid, subject.layout
    if valid is None:
        raise Skip("no valid_loader was given")
    # Indices see through augmentation, and past the part that was read.
    (source, ours), (other, theirs) = _indices(train.loader), _indices(valid.loader)
    if source is not None and source is other and (shared := len(ours & theirs)):
        _report(result, shared, len(theirs), is_leak=shared >= LEAKED_SHARE * len(theirs))
        return
    if not valid.batches:
        raise Skip(valid.failure)
    inputs = train.rows(layout, "input").values()
    bits = sum(map(entropy, inputs))
    has_floats = any(values.is_floating_point() for values in inputs)
    _compare(
        _hashes(train, layout), _hashes(valid, layout), bits, has_floats, train.share_read, result
    )
    if not (train.is_complete and valid.is_complete):
        result.summary += ", as far as the loaders were read"


def _compare(
    train: Hashes, valid: Hashes, bits: float, has_floats: bool, share_read: float, result: Result
) -> None:
    if not len(train) or not len(valid):
        raise Skip("the inputs hold no rows to compare")
    found = overlap(train, valid, share_read, bits, has_floats)
    _report(result, found["shared"], found["distinct"], is_leak=leaked_share(found) > 0)
    result.values["repeated_in_training"] = found["repeated"]


def _report(result: Result, shared: int, total: int, *, is_leak: bool) -> None:
    result.values = {"shared": shared, "validation_rows": total, "share": shared / total}
    result.summary = f"{shared:,} of {counted(total, 'distinct validation example')} in training"
    if is_leak:
        message = (
            f"{shared:,} of {total:,} validation examples ({shared / total:.0%}) are training "
            "examples too, so validation scores will be too good."
        )
        fix = "Remove duplicates and split first; oversample or augment only afterwards."
        add_finding(result, "data_leakage", "error", None, message, fix)


def _indices(loader: Any) -> tuple[Any, set[int]]:
    """The data set behind a plain DataLoader, and the indices that it draws from."""
    if not isinstance(loader, DataLoader):
        return None, set()
    sampler: Any = getattr(loader.batch_sampler, "sampler", None)
    if type(sampler) in (RandomSampler, SequentialSampler):
        indices: Any = range(len(sampler.data_source))
    elif type(sampler) is SubsetRandomSampler:
        indices = sampler.indices
    else:
        return None, set()
    dataset = loader.dataset
    while type(dataset) is Subset:
        indices, dataset = [dataset.indices[index] for index in indices], dataset.dataset
    return dataset, set(map(int, indices))


def _hashes(sample: Sample, layout: BatchLayout) -> Hashes:
    axis, hashes = sample.batch_axis(layout), []
    for batch in sample.batches:
        tensors = layout.input_tensors(batch)
        inputs = {key: rows_first(t, axis).cpu() for key, t in tensors.items() if t.ndim}
        mask = inputs.get("attention_mask")
        # Row numbers and the like differ between copies of an example.
        largest = max(inputs.values(), key=torch.numel)
        parts = [t for t in inputs.values() if len(t) == len(largest)]
        parts = [t for t in parts if t.ndim > 1 or t.is_floating_point() or largest.ndim == 1]
        if mask is not None and mask.ndim == 2:
            # The same text is padded to another length in another batch, on either side.
            order = (mask == 0).byte().argsort(dim=1, stable=True)
            parts = [
                t.where(mask != 0, 0).gather(1, order) if t.shape == mask.shape else t
                for t in parts
            ]
        hashes.append(hash_rows([t + 0.0 if t.is_floating_point() else t for t in parts]))
    return np.concatenate(hashes)


def _frame_rows(train: Any, valid: Any) -> tuple[Hashes, Hashes, float, bool]:
    common = [name for name in train.columns if name in valid.columns]
    if not common:
        raise ValueError("the two DataFrames have no column in common")
    both = sys.modules["pandas"].concat([train[common], valid[common]])
    table = torch.stack([as_numbers(both.iloc[:, i])[0] for i in range(both.shape[1])], 1)
    # As words, since float32 cannot tell dates or large ids apart.
    rows = hash_rows([(table.double() + 0.0).nan_to_num(torch.inf).view(torch.int32)])
    return rows[: len(train)], rows[len(train) :], entropy(table[: len(train)]), True
