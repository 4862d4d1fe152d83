"""Small sound runs on real data, into which the benchmarks of spikes and suspects plant faults."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, RMSprop

from benchmarks.corpus import datasets, models
from benchmarks.corpus.datasets import FASHION_MNIST, Rows
from cockpit.data.idx import read_pair


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


class Run(NamedTuple):
    data: Callable[[], Rows]
    model: Callable[[], nn.Module]
    optimizer: Callable[[Any], torch.optim.Optimizer]
    batch_size: int
    lossfunc: Callable[[Tensor, Tensor], Tensor] = cross_entropy

    def batches(self, count: int) -> Iterator[Tensor]:
        """The indices of shuffled epochs without end. The last batch of each may be small."""
        while True:
            yield from torch.randperm(count).split(self.batch_size)


def garments(first: int, count: int, pooled: bool = False) -> Rows:
    """From Fashion-MNIST's training set, with pixels from 0 to 1."""
    files = ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz")
    images, labels = (
        a[first : first + count] for a in read_pair(*map(FASHION_MNIST.joinpath, files))
    )
    pixels = torch.tensor(images, dtype=torch.float32).unsqueeze(1) / 255
    return F.avg_pool2d(pixels, 2) if pooled else pixels, torch.tensor(labels, dtype=torch.int64)


def _of(data: Callable[[], datasets.Data]) -> Callable[[], Rows]:
    return lambda: data().train


def _next_characters() -> Rows:
    tokens = datasets.windows().train[0]
    return tokens[:, :-1], tokens[:, 1:]


_MOMENTUM, _BINARY = partial(SGD, momentum=0.9), F.binary_cross_entropy_with_logits

TUNE = {
    "digits_mlp": Run(
        _of(datasets.digits), partial(models.mlp, 64, 64, 10), partial(Adam, lr=3e-3), 32
    ),
    "digits_lstm": Run(_of(datasets.digits), models.RowReader, partial(RMSprop, lr=3e-3), 16),
    "garments_wide": Run(
        partial(garments, 20_000, 3000, True),
        partial(models.mlp, 196, 256, 10),
        partial(Adam, lr=2e-3),
        64,
    ),
    "garments_sgd": Run(
        _of(datasets.fashion), partial(models.mlp, 196, 64, 10), partial(SGD, lr=0.1), 32
    ),
    "footwear": Run(
        _of(datasets.footwear), partial(models.mlp, 9, 32, 1), partial(Adam, lr=3e-3), 64, _BINARY
    ),
    "ink": Run(
        _of(datasets.table),
        partial(models.mlp, 9, 32, 1),
        partial(_MOMENTUM, lr=0.01),
        32,
        F.mse_loss,
    ),
    "text_gru": Run(
        _next_characters,
        lambda: models.token_model(models.Recurrent(nn.GRU)),
        partial(Adam, lr=5e-3),
        16,
    ),
}
"""The thresholds were set on these."""

REPORT = {
    "garments_mlp": Run(partial(garments, 0, 10_000), partial(models.mlp, 784, 64, 10), Adam, 64),
    "garments_cnn": Run(
        partial(garments, 40_000, 10_000, True),
        partial(models.cnn, 8, 16),
        partial(_MOMENTUM, lr=0.05),
        32,
    ),
    "text_gpt": Run(_next_characters, models.GPT, partial(AdamW, lr=3e-3), 16),
    "text_convolution": Run(
        _next_characters,
        lambda: models.token_model(models.TimeConvolution()),
        partial(Adam, lr=3e-3),
        32,
    ),
}
