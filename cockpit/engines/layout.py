"""Where in a tensor the samples are."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cockpit.transfers import sent


class Layout(NamedTuple):
    """The samples run along an axis, alone or flattened with something else.

    `leading` tells (B·T) from (T·B). With `runs`, the samples own so many indices each, in turn.
    """

    axis: int
    leading: bool = True
    runs: tuple[int, ...] = ()

    def split(self, tensor: Tensor, batch_size: int) -> Tensor:
        """A view with a new first axis for the samples. The old one keeps what remains of it.

        Runs are copied, and padded with zeros to one length.
        """
        if self.runs:
            parts = tensor.movedim(self.axis, 0).split(self.runs)
            return pad_sequence(list(parts), batch_first=True).movedim(1, self.axis + 1)
        if self.leading:
            return tensor.unflatten(self.axis, (batch_size, -1)).movedim(self.axis, 0)
        return tensor.unflatten(self.axis, (-1, batch_size)).movedim(self.axis + 1, 0)

    def along_axis(self, per_sample: Tensor, length: int) -> Tensor:
        """One entry per index of the axis: that of the sample which owns it."""
        if self.runs:
            return per_sample.repeat_interleave(torch.tensor(self.runs, device=per_sample.device))
        repeats = length // len(per_sample)
        return per_sample.repeat_interleave(repeats) if self.leading else per_sample.repeat(repeats)

    def spread(self, per_sample: Tensor, shape: Sequence[int]) -> Tensor:
        """Each sample's entry at all of its elements, without taking the memory for that."""
        entries = self.along_axis(per_sample, shape[self.axis])
        return entries.view(-1, *[1] * (len(shape) - self.axis - 1)).expand(*shape)

    def weigh(self, tensor: Tensor, weights: Tensor) -> Tensor:
        return tensor * self.spread(sent(weights.to(tensor.dtype), tensor.device), tensor.shape)


def possible_layouts(
    shape: Sequence[int], batch_size: int, time_first: bool, runs: Iterable[tuple[int, ...]] = ()
) -> Iterator[Layout]:
    """Every way in which the samples fit, the most likely first."""
    for lengths in runs:
        if len(lengths) == batch_size and set(lengths) != {1} and sum(lengths) in shape[:1]:
            yield Layout(0, runs=lengths)
    axes = list(range(len(shape)))
    if time_first:
        axes[:2] = axes[:2][::-1]
    yield from (Layout(axis) for axis in axes if shape[axis] == batch_size)
    for axis, length in enumerate(shape):
        if length > batch_size and length % batch_size == 0:
            yield Layout(axis, not time_first)
            yield Layout(axis, time_first)


def sample_weights(batch_size: int, generator: torch.Generator) -> Tensor:
    """Unequal weights in random order. Powers of two up to 1 neither round nor overflow."""
    return 2.0 ** (torch.randperm(batch_size, generator=generator, device="cpu") % 4 - 3)
