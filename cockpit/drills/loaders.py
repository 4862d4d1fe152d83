"""A drill's data: a draw from the embedded digits."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from cockpit.data import load_digits
from cockpit.drills.recipe import Recipe

PIXELS, CLASSES = 64, 10
_TRAINING_SIZE, _VALIDATION_SIZE = 320, 300


@dataclass(frozen=True, eq=False)
class Loader:
    """Batches of equal size: shuffled anew on each pass if there is a generator."""

    inputs: Tensor
    labels: Tensor
    batch_size: int
    generator: torch.Generator | None = None

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        size = len(self.labels)
        shuffled = self.generator is not None
        order = torch.randperm(size, generator=self.generator) if shuffled else torch.arange(size)
        for rows in order.split(self.batch_size)[: size // self.batch_size]:
            yield self.inputs[rows], self.labels[rows]


@cache
def _digits() -> tuple[Tensor, Tensor]:
    splits = load_digits()
    images = torch.cat([split.images for split in splits])
    return images.flatten(1), torch.cat([split.labels for split in splits])


def make_loaders(recipe: Recipe) -> tuple[Loader, Loader]:
    """For training and for validation. A repaired leak leaves the training data as it was."""
    inputs, labels = _digits()
    generator = torch.Generator().manual_seed(recipe.seed)
    order = torch.randperm(len(labels), generator=generator)
    training, validation = order[:_TRAINING_SIZE], order[-_VALIDATION_SIZE:]

    leaked = round(recipe.leaked_share * _VALIDATION_SIZE)
    validation = torch.cat([training[:leaked], validation[leaked:]])
    validation = validation[torch.randperm(_VALIDATION_SIZE, generator=generator)]

    given, mislabelled = labels[training], round(recipe.label_noise * _TRAINING_SIZE)
    offsets = torch.randint(1, CLASSES, (mislabelled,), generator=generator)
    given[:mislabelled] = (given[:mislabelled] + offsets) % CLASSES
    return (
        Loader(inputs[training], given, recipe.config.batch_size, generator),
        Loader(inputs[validation], labels[validation], _VALIDATION_SIZE),
    )
