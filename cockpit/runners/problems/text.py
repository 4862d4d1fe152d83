"""A text file as sequences of characters, split as in DeepOBS, and the models that predict them."""

import gzip
import math
import unicodedata
import warnings
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cockpit.data import DataError
from cockpit.errors import CockpitWarning
from cockpit.log.unpacking import decode
from cockpit.runners.problems.batches import Data, Windows

State = tuple[Tensor, Tensor]

_WINDOW = 50
# One part in this many is test data, and as much again is validation data.
_PARTS = 5
_TOLSTOI_CHARACTERS = 83


def tolstoi(data_dir: Path) -> Data:
    file = _find(data_dir, ("tolstoi",), "War and Peace")
    data = _load(file)
    if (characters := data.network_arguments["vocabulary"]) != _TOLSTOI_CHARACTERS:
        warnings.warn(
            f"{file} has {characters} distinct characters, and DeepOBS's War and Peace has "
            f"{_TOLSTOI_CHARACTERS}, so results are not comparable. text_char_rnn takes any text.",
            CockpitWarning,
            stacklevel=2,
        )
    return data


def any_text(data_dir: Path) -> Data:
    return _load(_find(data_dir, ("text", ""), "a text"))


def tokenise(text: str) -> Tensor:
    """Characters are numbered by falling frequency, and ties by their code."""
    codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
    _, tokens, counts = np.unique(codes, return_inverse=True, return_counts=True)
    return torch.from_numpy(np.argsort(-counts, kind="stable").argsort()[tokens])


def _load(file: Path) -> Data:
    tokens = tokenise(read_text(file))
    if (part := len(tokens) // _PARTS) <= _WINDOW:
        raise DataError(
            f"{file}: has {len(tokens)} characters, and it takes {_PARTS * (_WINDOW + 1)} "
            "to split a text"
        )
    valid, train, test = tokens.split([part, len(tokens) - 2 * part, part])
    return Data(
        train=Windows(train, _WINDOW),
        valid=Windows(valid, _WINDOW),
        test=Windows(test, _WINDOW),
        train_eval=Windows(train[:part], _WINDOW),
        network_arguments={"vocabulary": int(tokens.max()) + 1},
    )


def _find(data_dir: Path, folders: tuple[str, ...], content: str) -> Path:
    if data_dir.is_file():
        return data_dir
    for folder in (data_dir / name for name in folders):
        files = sorted(
            path
            for path in folder.glob("[!.]*")
            if path.name.lower().endswith((".txt", ".txt.gz")) and path.is_file()
        )
        files = [file for file in files if file.name == "input.txt"] or files
        if len(files) > 1:
            raise DataError(
                f"{folder}: holds several texts, such as {files[0].name} and {files[1].name}; "
                "set data_dir to one of the files"
            )
        if files:
            return files[0]
    raise DataError(
        f"{data_dir}: has no text to train on. Put {content} at "
        f"{data_dir.absolute() / folders[0] / 'input.txt'}, or set data_dir to the file."
    )


def read_text(file: Path) -> str:
    """Plain or gzipped, with "\\n" for line ends and composed accents, however it was saved."""
    try:
        content = file.read_bytes()
        text = decode(gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{file}: is a damaged gzip file ({error})") from error
    except OSError as error:
        raise DataError(f"{file}: cannot be read: {error.strerror or error}") from error
    except ValueError as error:
        raise DataError(f"{file}: {error}") from None
    if "\0" in text:
        raise DataError(f"{file}: has NUL bytes, so it is binary or UTF-16; save it as UTF-8")
    # Files that were joined have a byte-order mark at each seam.
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


class CharRNN(nn.Module):
    """Like `GPT`, it maps tokens (B, T) to logits (B, T, vocabulary)."""

    def __init__(self, vocabulary: int = 83) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, 128)
        self.lstm = nn.LSTM(128, 128, num_layers=2, dropout=0.2, batch_first=True)
        self.dense = nn.Linear(128, vocabulary)

    def forward(self, tokens: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        hidden, final_state = self.lstm(self.embedding(tokens), state)
        return self.dense(hidden), final_state


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.norm2, self.mlp_in = nn.LayerNorm(width), nn.Linear(width, 4 * width)
        self.mlp_out = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp_out(functional.gelu(self.mlp_in(self.norm2(x))))


class GPT(nn.Module):
    """GPT-2's architecture and initialisation (Radford et al., 2019), with an untied head."""

    def __init__(
        self, vocabulary: int, context: int = 50, width: int = 128, depth: int = 4, heads: int = 4
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.position = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(_Block(width, heads) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear | nn.Embedding):
                # The 2 · depth layers that add to the residual stream share its variance.
                shrink = math.sqrt(2 * depth) if name.endswith("_out") else 1.0
                nn.init.normal_(layer.weight, std=0.02 / shrink)
            if isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.bias)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.embedding(tokens) + self.position(positions)
        return self.head(self.norm(self.blocks(x)))


def sequence_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """For each sequence, the mean over time."""
    losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view_as(targets).mean(1)
