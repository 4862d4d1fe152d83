"""What the loss makes of a batch of sequences: which tokens it counts, and which it never sees."""

from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.checks.sequences import (
    Alignment,
    Padding,
    alignment,
    as_tokens,
    batch_first,
    layouts,
    padding_in,
)

_MOST_INPUTS, _OFTEN, _LONG_TAIL, _SPECIAL_IDS = 6, 8, 3, 3


def alignments(tensors: list[Tensor], labels: Tensor, counted: Tensor) -> dict[int, Alignment]:
    """By the place of each tensor that the labels are taken from. Targets have ignored entries."""
    tables = {place: as_tokens(tensor) for place, tensor in enumerate(tensors[:_MOST_INPUTS])}
    found = {p: alignment(t, labels, counted) for p, t in tables.items() if t is not None}
    aligned = {place: each for place, each in found.items() if each is not None}
    return dict(sorted(aligned.items(), key=lambda pair: bool(tensors[pair[0]].min() < 0)))


def end_tokens(model: nn.Module) -> set[int]:
    """Those that a model of Transformers is configured to stop at."""
    configs = (vars(module).get("config") for module in model.modules())
    given = next(filter(None, (getattr(c, "eos_token_id", None) for c in configs)), ())
    return {given} if isinstance(given, int) else set(given)


class Tokens:
    """Sums over the batches so far."""

    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self.aligned: dict[int, Alignment] = {}
        self._offsets: Counter[tuple[int | None, int, bool]] = Counter()
        self._pad: int | None = None
        # By token: how often it is a label, a row's last one, or real and ignored after one.
        self._labels, self._last, self._dropped = Counter[int](), Counter[int](), Counter[int]()
        self._first = Counter[int]()
        # For one that is ignored between two labels, those before it.
        self._before_holes: dict[int, set[int]] = defaultdict(set)

    def add(self, tensors: list[Tensor], main: Tensor, labels: Tensor, counted: Tensor) -> None:
        self.aligned = alignments(tensors, labels, counted)
        place, aligned = next(iter(self.aligned.items()), (None, None))
        source = main if place is None else tensors[place]
        if (tokens := as_tokens(source)) is None:
            return
        padding = padding_in(tokens, tensors)
        if aligned is not None:
            self._offsets[place, aligned.offset, aligned.is_scrambled] += 1
            ours, counts = (aligned.layout.by_position(t)[..., 0] for t in (labels, counted))
            padding = padding if padding and padding.time_axis == aligned.time_axis else None
            if padding is not None:  # The first of a run may end the sequence.
                is_pad = (ours == padding.token) & (ours.roll(1, 1) == padding.token)
                self.totals["padding"] += int((counts & is_pad).sum())
            if not source.is_floating_point() and aligned.offset == 1:
                self._add_successors(batch_first(tokens, aligned.time_axis), ours, counts, padding)
        elif padding is not None and (pair := _beside(tokens, padding, labels, counted)):
            ours, counts = pair
            filled = ours[counts & padding.mask]
            if len(filled) and (filled == filled.mode().values).float().mean() > 0.9:
                self.totals["padding"] += len(filled)
            if int(ours.max()) < int(tokens.max()) // 2:  # Tags, and not masked words.
                self.totals["untagged"] += int((~counts & ~padding.mask).sum())
        else:
            return
        self._pad = self._pad if padding is None else padding.token
        real = tokens.numel() - (0 if padding is None else int(padding.mask.sum()))
        self.totals.update(real=real, counted=int(counts.sum()))

    def _add_successors(
        self, tokens: Tensor, labels: Tensor, counted: Tensor, padding: Padding | None
    ) -> None:
        successors, length = tokens[:, 1:], min(tokens.shape[1] - 1, counted.shape[1])
        real = successors >= 0 if padding is None else ~padding.mask[:, 1:]
        self._labels.update(labels[counted].tolist())
        self._first.update(tokens[:, 0].tolist())
        successors, real, counted = (t[:, :length] for t in (successors, real, counted))
        is_scored = counted.any(1)
        last = (counted * torch.arange(length, device="cpu")).argmax(1, keepdim=True)
        # A run of one token is padding, also where it is as long in every row.
        is_new = successors != successors.roll(1, 1)
        tails = (real & is_new & (torch.arange(length, device="cpu") > last)).sum(1)[is_scored]
        self.totals.update(
            rows=len(counted),
            empty_rows=int((~is_scored).sum()),
            cut_rows=int((tails >= _LONG_TAIL).sum()),
        )
        if padding is not None and not padding.is_left:
            self._last.update(
                successors.gather(1, last)[is_scored & ~real[:, -1]].view(-1).tolist()
            )
        dropped = counted[:, :-1] & ~counted[:, 1:]
        is_real = real[:, 1:] | (padding is not None and not padding.is_told)
        self._dropped.update(successors[:, 1:][dropped & is_real].tolist())
        self.totals["told"] += padding is not None and padding.is_told
        holes = dropped[:, :-1] & counted[:, 2:]
        pairs = (successors[:, 1:-1][holes].tolist(), successors[:, :-2][holes].tolist())
        for token, before in zip(*pairs, strict=True):
            self._before_holes[token].add(before)

    def record(self, ends: set[int], ignore_index: int | None) -> dict[str, Any] | None:
        if not self.totals["real"]:
            return None
        source, offset, is_scrambled = max(
            self._offsets, key=self._offsets.__getitem__, default=(None, None, False)
        )
        keys = ("real", "counted", "padding", "untagged", "rows", "empty_rows", "cut_rows")
        return {key: self.totals[key] for key in keys} | {
            "source": source,
            "offset": offset,
            "scrambled": is_scrambled,
            "pad": self._pad if self._pad is not None and 0 <= self._pad < 2**31 else None,
            "unseen": self._unseen(ends, ignore_index),
        }

    def _unseen(self, ends: set[int], ignore_index: int | None) -> dict[str, Any] | None:
        """A token that follows labels in the data, and is never one itself."""
        for token, times in self._dropped.most_common(4):
            if times < _OFTEN or self._labels[token]:
                continue
            # A token that opens a document always follows the one that closes the last.
            before = self._before_holes.get(token, ())
            if token in ends or (token == self._pad and not ends and self._ends_texts(token)):
                return {"token": token, "times": times, "ends": True}
            opens_rows = self._first[token] >= 0.8 * self._first.total()
            if not opens_rows and (len(before) >= 3 or (before and token == ignore_index)):
                return {"token": token, "times": times, "ends": False}
        return None

    def _ends_texts(self, pad: int) -> bool:
        """Whether the token that pads is also meant to end a text."""
        if self.totals["told"]:
            return True  # The mask counts it as real.
        # Id 0 is kept for padding. Another is borrowed, unless texts end in a token of their own.
        token, times = next(iter(self._last.most_common(1)), (pad, 0))
        unpadded = self.totals["rows"] - self.totals["empty_rows"] - self._last.total()
        # One that also ends each turn inside a text is known by its id, next to that of padding.
        is_special = times >= self._labels[token] - unpadded or abs(token - pad) <= _SPECIAL_IDS
        has_its_own = times >= 0.8 * self._last.total() and is_special
        return pad != 0 and not has_its_own


def _beside(
    tokens: Tensor, padding: Padding, labels: Tensor, counted: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Labels and their mask, batch first, if there is one for each token."""
    for layout, fits in layouts(labels.shape, tokens, padding.time_axis):
        if fits and layout.length == padding.mask.shape[1]:
            return layout.by_position(labels)[..., 0], layout.by_position(counted)[..., 0]
    return None
