"""What collate functions make of rows of tokens."""

import torch
from torch import Tensor

from benchmarks.corpus.datasets import IGNORED, PAD, SEPARATOR
from benchmarks.corpus.program import Batch


def trimmed(tokens: Tensor) -> Tensor:
    """Padded only as far as the longest row needs."""
    return tokens[:, : int((tokens != PAD).sum(1).max())]


def with_attention_mask(x: Tensor, y: Tensor) -> Batch:
    x = trimmed(x)
    return x, (x != PAD).long(), y


def with_lengths(x: Tensor, y: Tensor) -> Batch:
    return trimmed(x), (x != PAD).sum(1), y


def without_padding(x: Tensor, y: Tensor) -> Batch:
    """The labels are left for the loss to shift."""
    return x, y.masked_fill(y == PAD, IGNORED)


def in_prompt(tokens: Tensor) -> Tensor:
    """Up to and with the separator."""
    return torch.arange(tokens.shape[1]) <= (tokens == SEPARATOR).long().argmax(1, keepdim=True)


def answers_only(x: Tensor, y: Tensor) -> Batch:
    return without_padding(x, y.masked_fill(in_prompt(y), IGNORED))


def shifted(x: Tensor, labels: Tensor) -> Batch:
    return x[:, :-1], labels[:, 1:]
