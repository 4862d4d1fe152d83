"""Validation examples that the model also trains on."""

import hashlib
import sys
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from cockpit.checks.preflight.frames import as_numbers, is_frame
from cockpit.checks.preflight.layout import Layout
from cockpit.checks.preflight.result import Result, attempt, counted
from cockpit.checks.preflight.sample import Sample, rows_first
from cockpit.checks.preflight.subject import ABSENT, Subject
from cockpit.diagnosis.finding import Finding
from cockpit.errors import Skip

# Up to this share of the validation rows are "a few natural repeats".
_FEW, _FEWEST_ROWS = 0.05, 4
# Rows with this many bits of entropy do not coincide by chance in such numbers.
_RICH_BITS, _RICH_SHARE = 48, 0.1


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
        return attempt(result, partial(_compare, *_frame_rows(train_loader, valid_loader)))
    if valid_loader is None:
        raise TypeError("valid_loader must yield batches, got None")
    subject = Subject(ABSENT, None, train_loader, ABSENT, valid_loader)
    return attempt(result, partial(data_leakage, subject), subject)


def data_leakage(subject: Subject, result: Result) -> None:
    train, valid, layout = subject.train, subject.valid, subject.layout
    if valid is None:
        raise Skip("no valid_loader was given")
    # Indices see through augmentation, and past the part that was read.
    (source, ours), (other, theirs) = _indices(train.loader), _indices(valid.loader)
    if source is not None and source is other and (shared := len(ours & theirs)):
        _report(result, shared, len(theirs), is_leak=shared >= _FEW * len(theirs))
        return
    if not valid.batches:
        raise Skip(valid.failure)
    inputs = train.rows(layout, "input").values()
    bits = sum(_entropy(values.reshape(len(values), -1)) for values in inputs)
    _compare(
        _fingerprints(train, layout), _fingerprints(valid, layout), bits, result, train.share_read
    )
    if not (train.is_complete and valid.is_complete):
        result.summary += ", as far as the loaders were read"


def _compare(
    train: list[Any], valid: list[Any], bits: float, result: Result, share_read: float = 1.0
) -> None:
    if not train or not valid:
        raise Skip("the inputs hold no rows to compare")
    copies, distinct = Counter(train), set(valid)
    shared = len(distinct & copies.keys())
    share = shared / len(distinct)
    # The chance that a new row is known already, going by the training rows (Good, 1953).
    natural = sum(count for count in copies.values() if count > 1) / len(train)
    seen = max(share_read, 0.2)  # A part of the training data holds only a part of a leak.
    is_many = share > _FEW * seen + 2 * natural or (
        bits >= _RICH_BITS and share > _RICH_SHARE * seen
    )
    is_all = shared == len(distinct) and bits >= _RICH_BITS
    _report(result, shared, len(distinct), is_leak=is_many and (shared >= _FEWEST_ROWS or is_all))
    result.values["repeated_in_training"] = natural


def _report(result: Result, shared: int, total: int, *, is_leak: bool) -> None:
    result.values = {"shared": shared, "validation_rows": total, "share": shared / total}
    result.summary = f"{shared:,} of {counted(total, 'distinct validation example')} in training"
    if is_leak:
        result.findings.append(
            Finding(
                "data_leakage",
                "error",
                message=f"{shared:,} of {total:,} validation examples ({shared / total:.0%}) are "
                "training examples too, so validation scores will be too good.",
                evidence=dict(result.values),
                fix="Remove duplicates and split first; oversample or augment only afterwards.",
            )
        )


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


def _fingerprints(sample: Sample, layout: Layout) -> list[bytes]:
    axis, prints = sample.batch_axis(layout), []
    for batch in sample.batches:
        tensors = layout.input_tensors(batch)
        inputs = {key: rows_first(t, axis).cpu() for key, t in tensors.items() if t.ndim}
        mask = inputs.get("attention_mask")
        # Row numbers and the like differ between copies of an example.
        largest = max(inputs.values(), key=torch.numel)
        parts = [t for t in inputs.values() if len(t) == len(largest)]
        parts = [t for t in parts if t.ndim > 1 or t.is_floating_point() or largest.ndim == 1]
        arrays = [(t.float() + 0.0 if t.is_floating_point() else t).numpy() for t in parts]
        for row in range(len(largest)):
            digest = hashlib.blake2b(digest_size=8)
            for array in arrays:
                # The same text is padded to another length in another batch.
                is_padded = mask is not None and array.shape == mask.shape
                kept = mask[row].numpy() != 0 if mask is not None and is_padded else ...
                digest.update(array[row][kept].tobytes())
            prints.append(digest.digest())
    return prints


def _frame_rows(train: Any, valid: Any) -> tuple[list[int], list[int], float]:
    common = [name for name in train.columns if name in valid.columns]
    if not common:
        raise ValueError("the two DataFrames have no column in common")
    both = sys.modules["pandas"].concat([train[common], valid[common]])
    table = torch.stack([as_numbers(both.iloc[:, i])[0] for i in range(both.shape[1])], 1)
    rows = [hash(row.tobytes()) for row in (table + 0.0).nan_to_num(torch.inf).numpy()]
    return rows[: len(train)], rows[len(train) :], _entropy(table[: len(train)])


def _entropy(table: Tensor) -> float:
    """Bits a row if its columns were independent, from up to 512 rows and 256 columns."""
    table = table[:: 1 + len(table) // 512, :: 1 + table.shape[1] // 256].double()
    bits = 0.0
    for column in table.nan_to_num(0).T:
        shares = column.unique(return_counts=True)[1] / len(column)
        bits -= float((shares * shares.log2()).sum())
    return bits
