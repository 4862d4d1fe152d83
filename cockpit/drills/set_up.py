"""What a drill's script calls: loaders of the embedded digits, and a model of stacked blocks."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cockpit.checks.row_hashes import hash_rows
from cockpit.data import load_digits
from cockpit.drills.recipe import Recipe

PIXELS, CLASSES = 64, 10
_TRAINING_SIZE, _VALIDATION_SIZE = 320, 300
_EXAMPLES = 12
ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
_PARTS = ("linear", "norm", "activation", "dropout")
Block = Callable[[int, int], nn.Module]


@dataclass(frozen=True, eq=False)
class Loader:
    """Batches of equal size: shuffled anew on each pass if there is a generator."""

    inputs: Tensor
    labels: Tensor
    batch_size: int
    generator: torch.Generator | None = None

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        size = len(self.labels)
        order = (
            torch.randperm(size, generator=self.generator) if self.generator else torch.arange(size)
        )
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


def describe_data(training: Loader, validation: Loader) -> dict[str, Any]:
    """For `inspect_data_batch`. The overlap is the share of validation rows that are trained on."""
    shared = int(np.isin(hash_rows([validation.inputs]), hash_rows([training.inputs])).sum())
    return {
        "class_overlap_score": shared / len(validation.labels),
        "train_size": len(training.labels),
        "val_size": len(validation.labels),
        "batch_size": training.batch_size,
        "feature_mean": training.inputs.mean().item(),
        "feature_std": training.inputs.std().item(),
        "label_counts": training.labels.bincount(minlength=CLASSES).tolist(),
        "train_examples": _examples(training),
        "val_examples": _examples(validation),
    }


def _examples(loader: Loader) -> list[dict[str, Any]]:
    """From all over the set. A picture is 64 hexadecimal digits, row by row, with f for black."""
    low, high = loader.inputs.aminmax()
    rows = slice(0, None, -(-len(loader.labels) // _EXAMPLES))
    pictures = (15 * (loader.inputs[rows] - low) / (high - low)).round().int().tolist()
    return [
        {"label": label, "pixels": "".join(f"{ink:x}" for ink in picture)}
        for label, picture in zip(loader.labels[rows].tolist(), pictures, strict=True)
    ]


class Classifier(nn.Sequential):
    """With `norm_frozen`, `train()` passes BatchNorm by, as models made for fine-tuning do."""

    norm_frozen = False

    def train(self, mode: bool = True) -> "Classifier":
        super().train(mode)
        for module in self.modules():
            if self.norm_frozen and isinstance(module, nn.BatchNorm1d):
                module.eval()
        return self


def block_of(recipe: Recipe) -> Block:
    config = recipe.config
    return lambda inputs, outputs: nn.Sequential(
        nn.Linear(inputs, outputs),
        nn.BatchNorm1d(outputs) if config.batch_norm else nn.Identity(),
        ACTIVATIONS[config.activation](),
        nn.Dropout(config.dropout, inplace=recipe.inplace_dropout),
    )


def build_model(recipe: Recipe, block: Block, depth: int, width: int) -> Classifier:
    """It draws its weights from the global generator."""
    model = Classifier()
    for number in range(1, depth + 1):
        parts = block(PIXELS if number == 1 else width, width).children()
        named = OrderedDict(zip(_PARTS, parts, strict=True))
        model.add_module(f"block{number}", nn.Sequential(named))
    nonlinearity = recipe.config.activation.replace("gelu", "relu")
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.kaiming_normal_(module.weight, nonlinearity=nonlinearity)  # type: ignore[arg-type]
            nn.init.zeros_(module.bias)
        elif isinstance(module, nn.BatchNorm1d) and module.running_var is not None:
            module.running_var.fill_(recipe.stale_variance)
    model.add_module("head", nn.Linear(width, CLASSES))
    model.norm_frozen = recipe.norm_frozen
    return model.train()
