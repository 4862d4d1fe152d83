"""Batches of sequences: their tokens, their padding, and how labels line up with them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cockpit.checks.moments import is_plain
from cockpit.checks.row_hashes import hash_rows, some_columns

# From a prediction's position to the token that it is scored against, the likeliest first.
_OFFSETS = (1, 0, 2, -1, 3)
_FEWEST_LABELS, _HASHED_FEATURES = 12, 16


def as_tokens(tensor: Tensor) -> Tensor | None:
    """A table of integers on the CPU, which are equal where the positions are."""
    if not is_plain(tensor) or tensor.dtype == torch.bool:
        return None
    if not tensor.is_floating_point():
        return torch.atleast_2d(tensor).cpu().long() if tensor.ndim in (1, 2) else None
    if tensor.ndim != 3:
        return None
    steps = tensor.detach().flatten(0, 1)
    if (first := steps[:64]).count_nonzero() == len(first) and (first.sum(1) == 1).all():
        return tensor.argmax(2).cpu()  # one-hot
    hashes = hash_rows([some_columns(steps, _HASHED_FEATURES)])
    return torch.from_numpy(hashes.view("int64")).view(tensor.shape[:2])


def batch_first(table: Tensor, time_axis: int) -> Tensor:
    return table if time_axis else table.transpose(0, 1)


class Padding(NamedTuple):
    """Runs of one token that fill up rows of different lengths.

    Attributes:
        mask: Where they are, batch first.
        is_told: The model is given a mask or the lengths.
    """

    mask: Tensor
    token: int
    time_axis: int
    is_left: bool
    is_told: bool = False


def padding_in(tokens: Tensor, others: Sequence[Tensor] = ()) -> Padding | None:
    """`others` are the batch's further tensors. A mask among them has the last word."""
    for time_axis, is_left in ((1, False), (1, True), (0, False), (0, True)):
        rows = batch_first(tokens, time_axis)
        if len(rows) < 2 or rows.shape[1] < 4:
            continue
        inwards = rows if is_left else rows.flip(1)
        token = int(inwards[:, 0].mode().values)
        run = (inwards == token).cumprod(1).bool()
        lengths, real = run.sum(1), inwards[~run]
        is_ragged = (lengths >= 2).float().mean() >= 0.25 and len(lengths.unique()) > 1
        inside = int((real == token).sum())
        is_rare = inside <= min(0.05 * len(real), 0.25 * int(lengths.sum()))
        if is_ragged and is_rare and len(real.unique()) >= 4:
            return _as_told(
                Padding(run if is_left else run.flip(1), token, time_axis, is_left), others
            )
    return None


def _as_told(padding: Padding, others: Sequence[Tensor]) -> Padding:
    """A mask may keep the first token of a run, which then ends the sequence."""
    mask, (count, length) = padding.mask, padding.mask.shape
    for other in (t for t in others if is_plain(t) and t.numel() in (count, mask.numel())):
        given = other.detach().squeeze().cpu()
        if given.shape == (count,) and not given.is_floating_point():
            real = torch.arange(length, device="cpu") < given[:, None]
            candidates = [~real.flip(1) if padding.is_left else ~real]
        elif given.ndim == 2 and len(given.unique()) == 2:
            candidates = [t for z in (given == 0, given != 0) for t in (z, z.T)]
        else:
            continue
        for told in (candidate for candidate in candidates if candidate.shape == mask.shape):
            if (told != mask).sum(1).max() <= 1:
                return padding._replace(mask=told, is_told=True)
    return padding


class Layout(NamedTuple):
    """How the positions of an output are ordered."""

    rows: int
    length: int
    is_time_major: bool

    def by_position(self, output: Tensor) -> Tensor:
        """With the shape (rows, length, features)."""
        sizes = (self.length, self.rows) if self.is_time_major else (self.rows, self.length)
        if output.ndim == 3 and output.shape[:2] != sizes and output.shape[::2] == sizes:
            output = output.transpose(1, 2)  # channels first
        elif output.ndim == 3 and output.shape[:2] == sizes[::-1] != sizes:
            output = output.transpose(0, 1)
        return batch_first(output.reshape(*sizes, -1), not self.is_time_major)


def layouts(shape: Sequence[int], tokens: Tensor, time_axis: int) -> Iterator[tuple[Layout, bool]]:
    """Each way in which labels could follow the tokens, and whether their shape allows it."""
    rows, length = batch_first(tokens, time_axis).shape
    count = torch.Size(shape).numel()
    if count % rows == 0 and abs(count // rows - length) <= max(_OFFSETS):
        for is_time_major in (not time_axis, bool(time_axis)):
            fits = len(shape) == 1 or shape[is_time_major] == rows
            yield Layout(rows, count // rows, is_time_major), fits


class Alignment(NamedTuple):
    """The label at each position is the token of the same row, `offset` places further on.

    Attributes:
        is_scrambled: That holds only if the labels are read in another order than the outputs.
    """

    layout: Layout
    time_axis: int
    offset: int
    is_scrambled: bool


def alignment(tokens: Tensor, labels: Tensor, counted: Tensor) -> Alignment | None:
    """`labels` and `counted` have an entry for each position of the output, in its order."""
    for time_axis in (1, 0):
        rows = batch_first(tokens, time_axis)
        for layout, fits in layouts(labels.shape, tokens, time_axis):
            ours, counts = (layout.by_position(t)[..., 0] for t in (labels, counted))
            # Runs, as of padding, agree at any offset.
            telling = counts & (ours != ours.roll(1, 1))
            for offset in _OFFSETS:
                places = torch.arange(layout.length, device="cpu") + offset
                compared = telling & (places >= 0) & (places < rows.shape[1])
                theirs = rows[:, places.clamp(0, rows.shape[1] - 1)][compared]
                is_enough = len(theirs) >= _FEWEST_LABELS and len(theirs.unique()) >= 3
                if is_enough and (theirs == ours[compared]).float().mean() >= 0.98:
                    return Alignment(layout, time_axis, offset, not fits)
    return None
