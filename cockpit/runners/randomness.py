"""The global random generators: seeding them for a run, and their state for a checkpoint."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from cockpit.randomness import RandomState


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
