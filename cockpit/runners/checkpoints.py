"""The checkpoint from which an interrupted run goes on."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from cockpit.errors import CockpitWarning, reason_of
from cockpit.runners.results import COCKPIT_FOLDER, replacing


class Checkpoint:
    """One file for a run, which each epoch replaces.

    Runs that differ in their schedule or quantities share a folder and a seed. `identity` holds
    such differences, and its hash in the file's name keeps one run from continuing another.
    """

    def __init__(self, folder: Path, random_seed: int, identity: Mapping[str, Any]) -> None:
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]
        self.path = folder / COCKPIT_FOLDER / f"random_seed__{random_seed}__{digest}.pt"
        self._has_warned = False

    def load(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        try:
            return torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception as error:
            raise self.unusable(
                "it is damaged, or holds more than tensors and plain data"
            ) from error

    def save(self, state: Mapping[str, Any]) -> None:
        """A failure costs only the chance to resume, so it warns, and training goes on."""
        try:
            with replacing(self.path) as draft:
                torch.save(state, draft)
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                message = f"{self.path}: the checkpoint cannot be written: {reason_of(error)}"
                warnings.warn(message, CockpitWarning, stacklevel=2)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def unusable(self, cause: str) -> ValueError:
        return ValueError(
            f"{self.path}: the interrupted run cannot go on from this checkpoint: {cause}. "
            "To start again, delete it or pass resume=False."
        )
