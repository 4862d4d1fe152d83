"""Labelled images in memory, ready to train on, and the digits that ship with Cockpit."""

import gzip
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Bytes = NDArray[np.uint8]

# Of the training images, one in this many is held out. For MNIST that is the usual 10,000.
HELD_OUT_EVERY = 6


class DataError(ValueError):
    """A data set cannot be had. The message is one line that names the place and the cause."""


@dataclass(frozen=True, eq=False)
class Split:
    """Images of shape (N, 1, height, width) in float32, and their classes of shape (N,)."""

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def sample(self, size: int) -> tuple[Tensor, Tensor]:
        """A random batch without repeats, of at most the whole split."""
        rows = torch.randperm(len(self))[:size]
        return self.images[rows], self.labels[rows]

    def epoch(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The split once, shuffled, in `len(self) // batch_size` batches of equal size."""
        batches = torch.randperm(len(self)).split(batch_size)
        for rows in batches[: len(self) // batch_size]:
            yield self.images[rows], self.labels[rows]


class Splits(NamedTuple):
    """A data set, standardised with the mean and the spread of its training pixels."""

    train: Split
    valid: Split
    test: Split

    @property
    def classes(self) -> int:
        return 1 + max(int(split.labels.max()) for split in self)


def hold_out(images: Bytes, labels: Bytes) -> tuple[tuple[Bytes, Bytes], tuple[Bytes, Bytes]]:
    """The rest and a random sixth. Always the same, and no global generator is touched."""
    order = np.random.default_rng(0).permutation(len(labels))
    held, rest = np.split(order, [len(labels) // HELD_OUT_EVERY])
    return (images[rest], labels[rest]), (images[held], labels[held])


def make_splits(train: tuple[Bytes, Bytes], test: tuple[Bytes, Bytes]) -> Splits:
    """From pairs of images (N, height, width) and labels. Validation comes out of `train`."""
    train, valid = hold_out(*train)
    pixels = torch.tensor(train[0], dtype=torch.float32)
    mean, spread = float(pixels.mean()), float(pixels.std()) or 1.0

    def standardised(images: Bytes, labels: Bytes) -> Split:
        scaled = torch.tensor(images, dtype=torch.float32).sub_(mean).div_(spread)
        return Split(scaled.unsqueeze(1), torch.tensor(labels, dtype=torch.int64))

    return Splits(standardised(*train), standardised(*valid), standardised(*test))


def load_digits() -> Splits:
    """1,797 images of 8 x 8 pixels: 1,249 to train on, 249 to validate and 299 to test."""
    # The UCI handwritten digits. DIGITS.md credits their authors.
    packed = files("cockpit.data").joinpath("digits.csv.gz").read_bytes()
    table = np.loadtxt(gzip.decompress(packed).decode().splitlines(), np.uint8, delimiter=",")
    return make_splits(*hold_out(table[:, :-1].reshape(-1, 8, 8), table[:, -1]))
