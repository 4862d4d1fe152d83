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

_START_AGAIN = "resume=False (--no-resume)"
# The named sets have gained these since version 0.1.0.
_LATER_QUANTITIES = ("attention_logits",)


class Checkpoint:
    """One file for a run, which each epoch replaces.

    Runs that differ in their code, data, schedule or quantities share a folder and a seed. Hashes
    of those in the file's name keep one run from continuing another.
    """

    def __init__(
        self,
        folder: Path,
        seed: int,
        settings: Mapping[str, Any],
        identity: Mapping[str, str],
        data_dir: Path,
    ) -> None:
        folder, start = folder / COCKPIT_FOLDER, f"random_seed__{seed}__"
        self.path = folder / f"{start}{_digest(settings)}__{_digest(identity)}.pt"
        self._siblings = f"{start}{_digest(settings)}__*.pt"
        # As version 0.1.0 named it, which knew the data by its path and the code not at all.
        keys = [key for key in settings["quantities"] if key not in _LATER_QUANTITIES]
        older = {**settings, "quantities": keys, "data_dir": str(data_dir.resolve())}
        self._unchecked = folder / f"{start}{_digest(older)}.pt"
        self._has_warned = False

    def of_other_code(self) -> list[Path]:
        """Those of interrupted runs that differ from this one only in their code or data."""
        return sorted(set(self.path.parent.glob(self._siblings)) - {self.path})

    def load(self) -> dict[str, Any] | None:
        if not self.path.exists() and self._unchecked.exists():
            warnings.warn(
                f"{self._unchecked}: the run goes on from this checkpoint of an earlier Cockpit, "
                "which does not say what code and data it had. If those have changed, start "
                f"again with {_START_AGAIN}.",
                CockpitWarning,
                stacklevel=2,
            )
            self._unchecked.replace(self.path)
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
        self._unchecked.unlink(missing_ok=True)

    def unusable(self, cause: str) -> ValueError:
        return ValueError(
            f"{self.path}: the interrupted run cannot go on from this checkpoint: {cause}. "
            f"To start again, delete it or pass {_START_AGAIN}."
        )


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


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
