"""What lets a run be repeated and resumed: its seeded generators, and its checkpoint."""

import hashlib
import json
import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cockpit.errors import CockpitWarning, reason_of
from cockpit.randomness import RandomState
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


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed `random`, NumPy and torch, make cuDNN deterministic, and put it all back afterwards."""
    cudnn = torch.backends.cudnn
    before, flags = RandomState([device]), (cudnn.deterministic, cudnn.benchmark)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = flags
        before.restore()


def generator_states(device: torch.device) -> dict[str, Any]:
    """As tensors and plain data."""
    state = RandomState([device])
    numpy = state.numpy
    keys, position = numpy["state"]["key"].tolist(), numpy["state"]["pos"]
    return {
        "python": state.python,
        "numpy": (numpy["bit_generator"], keys, position, numpy["has_gauss"], numpy["gauss"]),
        "cpu": state.cpu,
        **{d.type: saved for d, saved in state.accelerators.items()},
    }


def restore_generators(states: Mapping[str, Any], device: torch.device) -> None:
    state = RandomState([device])
    state.python, state.numpy, state.cpu = states["python"], states["numpy"], states["cpu"]
    state.accelerators = {d: states.get(d.type, now) for d, now in state.accelerators.items()}
    state.restore()
