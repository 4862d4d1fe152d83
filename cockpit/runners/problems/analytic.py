"""Functions with a known shape, written as networks, and the noise that is their data."""

import math
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cockpit.runners.problems.batches import Data, Samples

Surface = Callable[[Tensor, Tensor], Tensor]


def deep_spectrum_matrix() -> NDArray[np.float32]:
    """DeepOBS's Q: 90 eigenvalues in (0, 1) and 10 in (30, 60), under a random rotation.

    The order of the draws is part of the problem's definition.
    """
    random = np.random.RandomState(42)
    eigenvalues = np.concatenate([random.uniform(0, 1, 90), random.uniform(30, 60, 10)])
    angle = 2 * math.pi * random.uniform()
    cos, sin = math.cos(angle), math.sin(angle)
    rotation = np.array([[cos, sin], [-sin, cos]])
    for size in range(3, len(eigenvalues) + 1):
        target = random.standard_normal(size)
        grown = np.eye(size)
        normal = grown[0] - target / np.linalg.norm(target)
        normal /= np.linalg.norm(normal)
        grown[1:, 1:] = rotation
        rotation = grown - 2 * np.outer(normal, normal @ grown)
    return (rotation.T * eigenvalues @ rotation).astype(np.float32)


def deep_quadratic() -> nn.Module:
    """Maps x to Lᵀ(θ − x) with Q = LLᵀ. The mean square of that is (θ − x)ᵀQ(θ − x) / 100."""
    factor = torch.linalg.cholesky(torch.from_numpy(deep_spectrum_matrix()).double()).float()
    size = len(factor)
    shift, scale = nn.Linear(size, size), nn.Linear(size, size, bias=False)
    shift.weight = nn.Parameter(-torch.eye(size), requires_grad=False)
    shift.bias = nn.Parameter(torch.ones(size))
    scale.weight = nn.Parameter(factor.T.contiguous(), requires_grad=False)
    return nn.Sequential(OrderedDict(shift=shift, scale=scale))


class NoisySurface(nn.Module):
    """Maps each sample (x, y) to its loss f(u, v) + u·x + v·y."""

    def __init__(self, surface: Surface, start: tuple[float, float]) -> None:
        super().__init__()
        self.surface = surface
        self.u, self.v = (nn.Parameter(torch.tensor(value)) for value in start)

    def forward(self, noise: Tensor) -> Tensor:
        return self.surface(self.u, self.v) + self.u * noise[:, 0] + self.v * noise[:, 1]


def branin(u: Tensor, v: Tensor) -> Tensor:
    valley = v - 5.1 * u**2 / (4 * math.pi**2) + 5 * u / math.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * torch.cos(u) + 10


def beale(u: Tensor, v: Tensor) -> Tensor:
    return (1.5 - u + u * v) ** 2 + (2.25 - u + u * v**2) ** 2 + (2.625 - u + u * v**3) ** 2


def rosenbrock(u: Tensor, v: Tensor) -> Tensor:
    return (1 - u) ** 2 + 100 * (v - u**2) ** 2


def output_as_loss(losses: Tensor, _targets: Tensor) -> Tensor:
    return losses


def quadratic_data(_data_dir: Path) -> Data:
    def draw(seed: int) -> Tensor:
        return torch.from_numpy(np.random.RandomState(seed).normal(0, 0.6, (1000, 100))).float()

    return _against_zeros(train=draw(42), valid=draw(44), test=draw(43))


def two_d_data(_data_dir: Path) -> Data:
    def draw(seed: int) -> Tensor:
        noise = np.random.RandomState(seed).standard_normal((2, 10_000))
        return torch.from_numpy(noise.T).float().contiguous()

    return _against_zeros(train=draw(42), valid=draw(44), test=torch.zeros(10_000, 2))


def _against_zeros(train: Tensor, valid: Tensor, test: Tensor) -> Data:
    """Gaussian noise from DeepOBS's fixed seeds, the same in every run."""
    zeros = torch.zeros_like(train)
    return Data(
        Samples(train, zeros, shuffle=True, drop_last=True),
        Samples(valid, zeros, drop_last=True),
        Samples(test, zeros, drop_last=True),
    )
