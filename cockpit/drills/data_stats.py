"""What `inspect_data_batch` shows."""

from typing import Any

import numpy as np

from cockpit.checks.row_hashes import hash_rows
from cockpit.drills.loaders import CLASSES, Loader

_EXAMPLES = 12


def describe_data(training: Loader, validation: Loader) -> dict[str, Any]:
    """The overlap is the share of the validation rows that equal a training row."""
    shared = int(np.isin(hash_rows([validation.inputs]), hash_rows([training.inputs])).sum())
    return {
        "class_overlap_score": shared / len(validation.labels),
        "train_size": len(training.labels),
        "val_size": len(validation.labels),
        "batch_size": training.batch_size,
        "feature_mean": training.inputs.mean().item(),
        "feature_std": training.inputs.std().item(),
        "label_counts": training.labels.bincount(minlength=CLASSES).tolist(),
        "train_examples": _examples(training),
        "val_examples": _examples(validation),
    }


def _examples(loader: Loader) -> list[dict[str, Any]]:
    """From all over the set. A picture is 64 hexadecimal digits, row by row, with f for black."""
    low, high = loader.inputs.aminmax()
    rows = slice(0, None, -(-len(loader.labels) // _EXAMPLES))
    pictures = (15 * (loader.inputs[rows] - low) / (high - low)).round().int().tolist()
    return [
        {"label": label, "pixels": "".join(f"{ink:x}" for ink in picture)}
        for label, picture in zip(loader.labels[rows].tolist(), pictures, strict=True)
    ]
