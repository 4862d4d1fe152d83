"""From a framework's names for its metrics to those that the panel and the diagnosis read."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor

SPLITS = {"train": "train", "validation": "valid", "test": "test"}

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_KINDS = {"loss": "loss", "acc": "accuracy", "accuracy": "accuracy"}
# The first two are no curves, and Cockpit logs the others itself.
_RESERVED = re.compile(r"step|epoch|epoch_count|learning_rate(_\d+)?")


def numbers(metrics: Any) -> dict[str, float]:
    """The entries that are single real numbers."""
    if not isinstance(metrics, Mapping):
        return {}
    return {str(name): float(value) for name, value in metrics.items() if _is_number(value)}


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, Real)


def curves(metrics: Mapping[str, float], phase: str, per_batch: bool = False) -> dict[str, float]:
    """`val_loss`, `loss/val` and a `loss` in validation all become `valid_loss`.

    Other names stay, but that evaluation adds its split to those that name none. A single
    batch's value is never passed off as that of a split.
    """
    renamed: dict[str, float] = {}
    for name, value in metrics.items():
        if _RESERVED.fullmatch(name):
            continue
        words = re.split(r"[\s_/.-]+", name.lower().removesuffix("/dataloader_idx_0"))
        splits = [_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS]
        rest = [word for word in words if word not in _SPLIT_WORDS and word != "epoch"]
        key = name if splits or phase == "train" else f"{SPLITS[phase]}_{name}"
        if len(rest) == 1 and rest[0] in _KINDS and len(splits) <= 1:
            # A step that validation and test share calls both its results `val_loss`.
            split = splits[0] if splits and phase != "test" else SPLITS[phase]
            usual = f"{name}_step" if per_batch else f"{split}_{_KINDS[rest[0]]}"
            key = key if usual in renamed else usual
        renamed.setdefault(key, value)
    return renamed
