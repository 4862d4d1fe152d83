"""One run, as a comparison sees it, whether it comes from a result file or from a log."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cockpit.instruments.marks import Array
from cockpit.log import Log

SPLITS = ("train", "valid", "test")
LOSSES = tuple(f"{split}_loss" for split in SPLITS)
ACCURACIES = tuple(f"{split}_accuracy" for split in SPLITS)


@dataclass(frozen=True, eq=False)
class Run:
    """One seed of one setting.

    Attributes:
        source: The result file, or the log of a run that has none.
        name: The optimizer's, or for a mere log one made from its path.
        final: The last value of each loss and accuracy, under the log's keys: "valid_loss", ...
        by_epoch: The same keys, with a value before each epoch and after the last.
        hyperparameters: All that a result file says on the setting, with batch size and epochs.
        log: The contents of `log_file`, where they had to be read to know `final`.
        is_named: Whether the user named this very run, and not a tree that holds it.
    """

    source: Path
    name: str
    final: Mapping[str, float]
    diverged: bool = False
    problem: str = ""
    seed: int | None = None
    by_epoch: Mapping[str, Array] = field(default_factory=dict)
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    log_file: Path | None = None
    log: Log | None = None
    is_named: bool = False
