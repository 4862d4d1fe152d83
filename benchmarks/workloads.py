"""The networks that are timed. Imports nothing of Cockpit, since the peer has the same name."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Workload(NamedTuple):
    model: nn.Module
    # None where the model returns its own loss.
    lossfunc: nn.Module | None
    draw_batch: Callable[[], tuple[Tensor, Tensor]]

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        model, lossfunc, _ = self
        return model(x, labels=y).loss if lossfunc is None else lossfunc(model(x), y)


def classification(model: nn.Module, size: int, *shape: int, signal: float = 0.1) -> Workload:
    """Noise around a pattern per class, so that there is something to learn."""
    patterns = torch.randn(10, *shape)

    def draw() -> tuple[Tensor, Tensor]:
        labels = torch.randint(10, (size,))
        return signal * patterns[labels] + torch.randn(size, *shape), labels

    return Workload(model, nn.CrossEntropyLoss(), draw)


def mlp(batch: float = 1, width: float = 1) -> Workload:
    a, b, c = (round(units * width) for units in (1000, 500, 100))
    model = nn.Sequential(
        *(nn.Flatten(), nn.Linear(784, a), nn.ReLU(), nn.Linear(a, b), nn.ReLU()),
        *(nn.Linear(b, c), nn.ReLU(), nn.Linear(c, 10)),
    )
    return classification(model, round(128 * batch), 1, 28, 28)


def three_conv_three_dense(batch: float = 1, width: float = 1) -> Workload:
    a, b, c, d, e = (round(units * width) for units in (64, 96, 128, 512, 256))

    def block(inputs: int, outputs: int, kernel: int, padding: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, kernel, padding=padding)
        return [convolution, nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True)]

    model = nn.Sequential(
        *(*block(3, a, 5, 0), *block(a, b, 3, 0), *block(b, c, 3, 1), nn.Flatten()),
        *(nn.Linear(9 * c, d), nn.ReLU(), nn.Linear(d, e), nn.ReLU(), nn.Linear(e, 10)),
    )
    return classification(model, round(128 * batch), 3, 32, 32)


def small_cnn(batch: float = 1, width: float = 1) -> Workload:
    a, b, c = (round(units * width) for units in (8, 16, 64))
    model = nn.Sequential(
        *(nn.Conv2d(1, a, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(49 * b, c), nn.ReLU(), nn.Linear(c, 10)),
    )
    return classification(model, round(32 * batch), 1, 28, 28)


def gpt2(batch: float = 1, width: float = 1, layers: int = 4, length: int = 64) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 4 * round(32 * width), "n_layer": layers, "n_head": 4, "n_positions": length}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=256, **sizes, bos_token_id=0, eos_token_id=0))

    def draw() -> tuple[Tensor, Tensor]:
        tokens = torch.randint(1, 9, (round(16 * batch), length)).cumsum(1) % 256
        return tokens, tokens

    return Workload(model.train(), None, draw)


def small_gpt2(batch: float = 1, width: float = 1) -> Workload:
    return gpt2(batch, width / 2, layers=2, length=24)


WORKLOADS = {"mlp": mlp, "3c3d": three_conv_three_dense, "gpt2": gpt2}
# Their steps are so short that Python's overhead rules.
SMALL_WORKLOADS = {"small-cnn": small_cnn, "small-gpt2": small_gpt2}
