"""A problem's data, and the ways to cut it into batches."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

Batch = tuple[Tensor, Tensor]

_PIECE = 16


@runtime_checkable
class Source(Protocol):
    def steps(self, batch_size: int) -> int:
        """The number of batches in a pass."""

    def batches(self, batch_size: int) -> Iterator[Batch]:
        """One pass. Randomness comes from the global generators, which a checkpoint saves."""


@dataclass(frozen=True, eq=False)
class Samples:
    """Tensors in memory, with one sample in each row.

    Args:
        targets: None makes the transformed inputs the targets, for an autoencoder.
        transform: Applied to each batch of inputs.
        shuffle: Draw a new order for each pass.
        drop_last: Leave out the last batch if it is incomplete.
        limit: The most samples in a pass.
    """

    inputs: Tensor
    targets: Tensor | None
    transform: Callable[[Tensor], Tensor] | None = None
    shuffle: bool = False
    drop_last: bool = False
    limit: int | None = None

    def __post_init__(self) -> None:
        if self.targets is not None and len(self.targets) != len(self.inputs):
            raise ValueError(f"{len(self.inputs)} inputs come with {len(self.targets)} targets")

    def steps(self, batch_size: int) -> int:
        whole, rest = divmod(len(range(len(self.inputs))[: self.limit]), batch_size)
        return whole + bool(rest and not self.drop_last)

    def batches(self, batch_size: int) -> Iterator[Batch]:
        order = (torch.randperm if self.shuffle else torch.arange)(len(self.inputs))
        for rows in order[: self.limit].split(batch_size)[: self.steps(batch_size)]:
            inputs = self.inputs[rows]
            if self.transform is not None:
                inputs = self.transform(inputs)
            yield inputs, inputs if self.targets is None else self.targets[rows]


@dataclass(frozen=True, eq=False)
class Windows:
    """A sequence, cut into one stream for each row of the batch and read in order.

    The targets are the inputs, one position later.
    """

    tokens: Tensor
    length: int

    def steps(self, batch_size: int) -> int:
        return max(len(self.tokens) - 1, 0) // (batch_size * self.length)

    def batches(self, batch_size: int) -> Iterator[Batch]:
        steps = self.steps(batch_size)
        used = steps * batch_size * self.length
        inputs, targets = (
            self.tokens[start : start + used].view(batch_size, steps, self.length)
            for start in (0, 1)
        )
        for step in range(steps):
            yield inputs[:, step].contiguous(), targets[:, step].contiguous()


@dataclass(frozen=True, eq=False)
class _Loaded:
    dataset: Dataset[Any]
    training: bool

    def steps(self, batch_size: int) -> int:
        return len(self._loader(batch_size))

    def batches(self, batch_size: int) -> Iterator[Batch]:
        return iter(self._loader(batch_size))

    def _loader(self, batch_size: int) -> DataLoader[Any]:
        return DataLoader(self.dataset, batch_size, shuffle=self.training, drop_last=self.training)


def items_of(dataset: Any) -> Iterator[Any]:
    """Of a map-style Dataset, some at a time. Its attributes would not tell what its files hold."""
    yield from DataLoader(dataset, _PIECE, collate_fn=tuple)


Split = Source | Dataset[Any] | tuple[Any, Any]


@dataclass(frozen=True, eq=False)
class Data:
    """The splits of a data set.

    Each is a pair (inputs, targets) of tensors or arrays, a torch Dataset of such pairs, or
    `Samples`. The first two kinds are shuffled for training, in whole batches only.

    Args:
        train_eval: What `train_losses` is measured on. By default all of `train`.
        network_arguments: Keywords for the problem's `network`, such as a vocabulary's size.
    """

    train: Split
    valid: Split
    test: Split
    train_eval: Split | None = None
    network_arguments: Mapping[str, Any] = field(default_factory=dict)

    def contents(self) -> Iterator[Any]:
        """All that makes it this data, in pieces, wherever it was read from."""
        yield dict(self.network_arguments)
        for phase in ("train", "valid", "test", "train_eval"):
            if phase == "train_eval" and self.train_eval is None:
                continue
            source = self.source(phase)
            if isinstance(source, Samples | Windows):
                yield source
            elif isinstance(source, _Loaded):
                yield from items_of(source.dataset)
            else:
                yield from source.batches(_PIECE if source.steps(_PIECE) else 1)

    def source(self, phase: str) -> Source:
        split, training = getattr(self, phase), phase == "train"
        if split is None and phase == "train_eval":
            split = self.train
        if isinstance(split, Source):
            return split
        if isinstance(split, Dataset) and not isinstance(split, IterableDataset):
            return _Loaded(split, training)
        if isinstance(split, tuple | list) and len(split) == 2:
            inputs, targets = map(torch.as_tensor, split)
            return Samples(inputs, targets, shuffle=training, drop_last=training)
        raise TypeError(
            f"the {phase} data must be a pair (inputs, targets), a map-style Dataset or Samples, "
            f"got {type(split).__name__}"
        )
