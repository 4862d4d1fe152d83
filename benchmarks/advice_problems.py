"""Small, unlike problems on which advice is checked against grids, in two halves.

Thresholds are set on `tune`, and the figures of docs/performance.md are from `report`.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.corpus import datasets
from benchmarks.corpus.datasets import Data, split
from benchmarks.corpus.models import (
    GPT,
    Apply,
    Recurrent,
    RowReader,
    TimeConvolution,
    Transformer,
    cnn,
    mlp,
    resnet,
    token_model,
)
from benchmarks.corpus.recipes import next_token_loss


class Problem(NamedTuple):
    data: Callable[[], Data]
    model: Callable[[], nn.Module]
    loss: Callable[[Tensor, Tensor], Tensor]
    batch: int
    steps: int


def _drawn(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@cache
def teacher() -> Data:
    """What a random network computes, with little noise."""
    x = _drawn(0, 20_000, 16)
    y = (x @ _drawn(1, 16, 12) / 3).tanh() @ _drawn(2, 12, 1) / 3
    return split(x, y + 0.05 * _drawn(3, 20_000, 1))


@cache
def friedman() -> Data:
    """Friedman's first function of five features, beside five that mean nothing."""
    x = torch.rand(12_000, 10, generator=torch.Generator().manual_seed(0))
    a, b, c, d, e = x.T[:5]
    y = 10 * (math.pi * a * b).sin() + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e + _drawn(1, 12_000)
    return split(x, y[:, None]).standard_inputs().standard_targets()


@cache
def spirals() -> Data:
    arm, radius = torch.arange(6000) % 3, torch.linspace(0.1, 2, 6000)
    angle = 3 * radius + arm * 2 * math.pi / 3 + 0.4 * _drawn(0, 6000)
    return split(radius[:, None] * torch.stack([angle.sin(), angle.cos()], 1), arm)


@cache
def series() -> Data:
    """The next three values of a mixture of waves, from the last twelve."""
    time = torch.arange(15) * (0.5 + 0.15 * _drawn(0, 8000, 1)) + 10 * _drawn(1, 8000, 1)
    waves = time.sin() + 0.5 * (2.3 * time).cos() + 0.1 * _drawn(2, 8000, 15)
    return split(waves[:, :12, None], waves[:, 12:])


def _rebuilt_garments() -> Data:
    return datasets.unit_fashion().rows(lambda x, _: (x, x.flatten(1)))


def _last(x: Tensor) -> Tensor:
    return x[:, -1]


def _plain_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3), nn.ReLU()),
        mlp(256, 32, 10),
    )


def _patch_transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0, batch_first=True, norm_first=True)
    patches = nn.Conv2d(1, 32, 7, 7), Apply(lambda x: x.flatten(2).mT)
    return nn.Sequential(*patches, layer, nn.LayerNorm(32), mlp(128, 10))


def _window_model() -> nn.Module:
    embedding = nn.Embedding(datasets.ALPHABET, 12)
    return nn.Sequential(embedding, mlp(72, 96, datasets.ALPHABET, activation=nn.Tanh))


def _next_character() -> Data:
    return datasets.characters().rows(lambda x, y: (x[:, -6:], y[:, -1]))


def _forecaster() -> nn.Module:
    return nn.Sequential(nn.Linear(1, 32), Recurrent(nn.GRU), Apply(_last), nn.Linear(32, 3))


_classes, _squares = F.cross_entropy, F.mse_loss
HALVES = {
    "tune": {
        "digits_mlp": Problem(datasets.digits, lambda: mlp(64, 64, 32, 10), _classes, 32, 300),
        "fashion_linear": Problem(datasets.unit_fashion, lambda: mlp(196, 10), _classes, 16, 800),
        "fashion_deep_mlp": Problem(
            datasets.fashion,
            lambda: mlp(196, 64, 64, 64, 10, batch_norm=True, dropout=0.1),
            *(_classes, 64, 400),
        ),
        "fashion_cnn": Problem(datasets.fashion, lambda: cnn(6, 8), _classes, 16, 300),
        "digits_lstm": Problem(datasets.digits, RowReader, _classes, 32, 300),
        "text_gpt": Problem(datasets.characters, partial(GPT, 24), next_token_loss, 8, 300),
        "text_window": Problem(_next_character, _window_model, _classes, 64, 500),
        "text_cnn": Problem(
            datasets.characters, lambda: token_model(TimeConvolution()), next_token_loss, 8, 400
        ),
        "table": Problem(datasets.table, lambda: mlp(9, 32, 32, 1), _squares, 32, 600),
        "teacher": Problem(teacher, lambda: mlp(16, 64, 1, activation=nn.Tanh), _squares, 64, 1500),
        "autoencoder": Problem(
            _rebuilt_garments, lambda: mlp(196, 48, 16, 48, 196), _squares, 32, 500
        ),
        "spirals": Problem(spirals, lambda: mlp(2, 48, 48, 3), _classes, 128, 600),
    },
    "report": {
        "fashion_mlp": Problem(datasets.fashion, lambda: mlp(196, 96, 10), _classes, 32, 1000),
        "fashion_plain_cnn": Problem(datasets.unit_fashion, _plain_cnn, _classes, 32, 400),
        "digits_resnet": Problem(datasets.digits, resnet, _classes, 16, 300),
        "fashion_transformer": Problem(datasets.fashion, _patch_transformer, _classes, 32, 300),
        "text_transformer": Problem(
            datasets.characters, partial(Transformer, dropout=0), next_token_loss, 8, 400
        ),
        "text_lstm": Problem(
            datasets.characters, lambda: token_model(Recurrent(nn.LSTM)), next_token_loss, 8, 400
        ),
        "friedman": Problem(
            friedman, lambda: mlp(10, 48, 48, 1, activation=nn.GELU), _squares, 32, 2000
        ),
        "forecast_gru": Problem(series, _forecaster, _squares, 16, 300),
    },
}

# Each with the exponent k of a usual rate, 10^(k/2), at which its grids begin.
OPTIMIZERS: dict[str, tuple[Callable[..., Any], int]] = {
    "sgd": (torch.optim.SGD, -1),
    "momentum": (partial(torch.optim.SGD, momentum=0.9), -2),
    "adamw": (torch.optim.AdamW, -4),
    "rmsprop": (torch.optim.RMSprop, -5),
}

# Of the share of the run that is done.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1,
    "cosine": lambda done: min(0.01 + done / 0.08, (1 + math.cos(math.pi * done)) / 2),
    "stairs": lambda done: 0.2 ** ((done >= 0.5) + (done >= 0.8)),
}
_TURNS = ("constant", "cosine", "constant", "stairs", "constant", "cosine", "constant")


def schedule_of(half: str, problem: str, optimizer: str) -> str:
    """They take turns, so that each problem and each optimizer meets several."""
    return _TURNS[(2 * list(HALVES[half]).index(problem) + list(OPTIMIZERS).index(optimizer)) % 7]
