"""Gaussian noise from DeepOBS's fixed seeds, the same in every run."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cockpit.runners.problems.batches import Data, Samples


def quadratic(_data_dir: Path) -> Data:
    def draw(seed: int) -> Tensor:
        return torch.from_numpy(np.random.RandomState(seed).normal(0, 0.6, (1000, 100))).float()

    return _against_zeros(train=draw(42), valid=draw(44), test=draw(43))


def two_d(_data_dir: Path) -> Data:
    def draw(seed: int) -> Tensor:
        noise = np.random.RandomState(seed).standard_normal((2, 10_000))
        return torch.from_numpy(noise.T).float().contiguous()

    return _against_zeros(train=draw(42), valid=draw(44), test=torch.zeros(10_000, 2))


def _against_zeros(train: Tensor, valid: Tensor, test: Tensor) -> Data:
    zeros = torch.zeros_like(train)
    return Data(
        Samples(train, zeros, shuffle=True, drop_last=True),
        Samples(valid, zeros, drop_last=True),
        Samples(test, zeros, drop_last=True),
    )
