"""Real data, small enough for a run of a second: images, text, and tables measured from images."""

import argparse
import inspect
import random
import tarfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.nn import functional as F

from cockpit.data import DataError, load_digits
from cockpit.data.idx import read_pair

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
ALPHABET = 96  # printable ASCII, and one token for all else
CONTEXT = 24
MEASUREMENTS = 9
PAD, EOS, MASK, SEPARATOR = range(4)  # in the data sets that are padded
IGNORED = -100
_HELD_OUT = 384

Rows = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Data:
    train: Rows
    held_out: Rows

    def rows(self, change: Callable[[Tensor, Tensor], Rows]) -> "Data":
        return Data(change(*self.train), change(*self.held_out))

    def inputs(self, change: Callable[[Tensor], Tensor]) -> "Data":
        return self.rows(lambda x, y: (change(x), y))

    def targets(self, change: Callable[[Tensor], Tensor]) -> "Data":
        return self.rows(lambda x, y: (x, change(y)))

    def training_rows(self, choose: Callable[[Tensor, Tensor], Rows]) -> "Data":
        return replace(self, train=choose(*self.train))

    def first(self, count: int) -> "Data":
        return self.training_rows(lambda x, y: (x[:count], y[:count]))

    def sorted_by_class(self) -> "Data":
        order = self.train[1].flatten().argsort(stable=True)
        return self.training_rows(lambda x, y: (x[order], y[order]))

    def standard_inputs(self) -> "Data":
        return self.inputs(_standardiser(self.train[0]))

    def standard_targets(self) -> "Data":
        return self.targets(_standardiser(self.train[1]))


def _standardiser(values: Tensor) -> Callable[[Tensor], Tensor]:
    """A table is scaled column by column, and images as a whole."""
    spread, mean = torch.std_mean(values, dim=0 if values.ndim == 2 else None)
    return lambda x: (x - mean) / spread.where(spread > 0, 1)


def split(x: Tensor, y: Tensor) -> Data:
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    held, kept = order[:_HELD_OUT], order[_HELD_OUT:]
    return Data((x[kept], y[kept]), (x[held], y[held]))


@cache
def digits() -> Data:
    """Standardised images of 1 x 8 x 8."""
    train, valid, _ = load_digits()
    return Data((train.images, train.labels), (valid.images, valid.labels))


def unit_digits() -> Data:
    return digits().inputs(lambda x: (x - x.min()) / (x.max() - x.min()))


def digit_halves() -> Data:
    """Regression: the lower 32 pixels from the upper 32."""
    return digits().rows(lambda x, _: (x[:, 0, :4].flatten(1), x[:, 0, 4:].flatten(1)))


@cache
def _garments() -> Rows:
    if not FASHION_MNIST.is_dir():
        raise DataError(f"{FASHION_MNIST} is missing: install Debian's dataset-fashion-mnist")
    images, labels = read_pair(
        FASHION_MNIST / "t10k-images-idx3-ubyte.gz", FASHION_MNIST / "t10k-labels-idx1-ubyte.gz"
    )
    return torch.tensor(images, dtype=torch.float32), torch.tensor(labels, dtype=torch.int64)


@cache
def raw_fashion() -> Data:
    """Images of 1 x 14 x 14, from 0 to 255."""
    images, labels = _garments()
    return split(F.avg_pool2d(images.unsqueeze(1), 2).round(), labels)


def fashion() -> Data:
    return raw_fashion().standard_inputs()


def unit_fashion() -> Data:
    return raw_fashion().inputs(lambda x: x / 255)


@cache
def raw_table() -> Data:
    """Regression: the ink in a garment's lower half, from measurements of its upper half."""
    upper, lower = _garments()[0].split(14, dim=1)
    inked = (upper > 20).float()
    columns = [
        upper.sum((1, 2)),
        inked.sum((1, 2)),
        inked[:, 5].sum(1),
        inked[:, 13].sum(1),
        upper[:, 13].mean(1),
        upper.std((1, 2)),
        upper.diff(dim=2).abs().sum((1, 2)),
        upper[:, :5, 11:17].mean((1, 2)),
        (upper - upper.flip(2)).abs().sum((1, 2)),
    ]
    return split(torch.stack(columns, dim=1), lower.sum((1, 2)).unsqueeze(1))


def table() -> Data:
    return raw_table().standard_inputs().standard_targets()


def footwear() -> Data:
    """The same measurements, and whether the garment is a shoe."""
    is_shoe = torch.isin(_garments()[1], torch.tensor([5, 7, 9])).float().unsqueeze(1)
    labels, measured = split(is_shoe, is_shoe), table()
    return Data((measured.train[0], labels.train[1]), (measured.held_out[0], labels.held_out[1]))


def _tokens(lines: list[str]) -> Tensor:
    return torch.tensor([[min(max(ord(c) - 32, 0), ALPHABET - 1) for c in line] for line in lines])


def _manual() -> list[str]:
    """The lines of Python's language reference, each once."""
    lines = (line.strip() for text in topics.values() for line in text.splitlines())
    return [line for line in dict.fromkeys(lines) if any(c.isalpha() for c in line)]


@cache
def characters() -> Data:
    """Language modelling: each character's successor."""
    text, width = " ".join(_manual()), CONTEXT + 1
    pieces = {text[i : i + CONTEXT]: text[i : i + width] for i in range(0, 200_000, width)}
    windows = _tokens(list(pieces.values()))
    return split(windows[:, :-1], windows[:, 1:])


def one_hot_characters() -> Data:
    """A character from the twelve before it."""
    return characters().rows(
        lambda x, y: (F.one_hot(x[:, -12:], ALPHABET).flatten(1).float(), y[:, -1])
    )


def _line_starts() -> tuple[list[str], list[str]]:
    source = "".join(inspect.getsource(module) for module in (argparse, tarfile, zipfile))
    code, prose = (
        list(dict.fromkeys(line[:CONTEXT] for line in lines if len(line) >= CONTEXT))[:2500]
        for lines in (map(str.strip, source.splitlines()), _manual())
    )
    return code, prose


@cache
def code_or_prose() -> Data:
    """Whether the start of a line is from Python's library or from its manual."""
    code, prose = _line_starts()
    labels = torch.tensor([1.0] * len(code) + [0.0] * len(prose))
    return split(_tokens(code + prose), labels.unsqueeze(1))


def text() -> Tensor:
    """The manual as one sequence."""
    return _tokens([" ".join(_manual())[:20_000]])[0]


def _encoded(piece: str) -> list[int]:
    """With the first ids left to the special tokens."""
    return [min(max(ord(c) - 32, 0) + SEPARATOR + 1, ALPHABET - 1) for c in piece]


def _padded(rows: list[list[int]]) -> Tensor:
    return torch.tensor([row + [PAD] * (CONTEXT - len(row)) for row in rows])


def _pieces(shortest: int, longest: int) -> list[str]:
    """The manual cut into pieces of these lengths, which start with a word and do not overlap."""
    draw, words, pieces = random.Random(0), iter(" ".join(_manual()).split()), []
    for piece in words:
        length = draw.randint(shortest, longest)
        while len(piece) < length:
            piece += " " + next(words, "")
        pieces.append(piece[:length])
    return list(dict.fromkeys(pieces))[:6000]


@cache
def windows() -> Data:
    """Full rows of text without any padding, each its own target."""
    tokens = _padded([_encoded(piece) for piece in _pieces(CONTEXT, CONTEXT)])
    return split(tokens, tokens)


@cache
def phrases() -> Data:
    """From 2 to 23 characters, an EOS and padding. Each row is its own target, not yet shifted."""
    tokens = _padded([[*_encoded(piece), EOS] for piece in _pieces(2, CONTEXT - 1)])
    return split(tokens, tokens)


@cache
def completions() -> Data:
    """As `phrases`, with a separator between a prompt of 4 to 8 characters and its answer."""
    rows = [_encoded(piece) for piece in _pieces(9, CONTEXT - 2)]
    cuts = (4 + index % 5 for index in range(len(rows)))
    tokens = _padded(
        [[*row[:cut], SEPARATOR, *row[cut:], EOS] for row, cut in zip(rows, cuts, strict=True)]
    )
    return split(tokens, tokens)


@cache
def padded_code_or_prose() -> Data:
    """As `code_or_prose`, with lines of 8 to 24 characters."""
    draw = random.Random(0)
    labels = {
        line[: draw.randint(8, CONTEXT)]: label
        for label, lines in zip((1.0, 0.0), _line_starts(), strict=True)
        for line in lines
    }
    tokens = _padded([_encoded(line) for line in labels])
    return split(tokens, torch.tensor(list(labels.values())).unsqueeze(1))


def word_ends(tokens: Tensor) -> Tensor:
    """Tags: whether a character is inside a word, ends one, or is a space."""
    (space,) = _encoded(" ")
    following = F.pad(tokens[:, 1:], (0, 1))
    tags = torch.where(tokens == space, 2, (following <= space).long())
    return tags.masked_fill(tokens == PAD, IGNORED)


def ink_series() -> Tensor:
    """A time series: the ink in each row of one garment after another, standardised."""
    ink = _garments()[0][:120].sum(2).flatten()
    return (ink - ink.mean()) / ink.std()
