"""Jobs that are unlike each other, each of which is hard on another part of Cockpit."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from benchmarks.workloads import Workload, classification


class Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), dropout
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.dense = nn.Sequential(
            *(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU()),
            *(nn.Linear(4 * width, width), nn.Dropout(dropout)),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.dense(x)


class Transformer(nn.Module):
    def __init__(self, words: int, width: int, depth: int, dropout: float, saves: bool) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.saves = saves

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.saves else block(x)
        return self.head(x).flatten(0, 1)


class Recurrent(nn.Module):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0]).flatten(0, 1)


class GraphNetwork(nn.Module):
    def __init__(self, neighbours: Tensor) -> None:
        super().__init__()
        self.neighbours, self.first, self.last = neighbours, nn.Linear(64, 16), nn.Linear(16, 7)

    def forward(self, x: Tensor) -> Tensor:
        hidden = torch.spmm(self.neighbours, self.first(x)).relu()
        return torch.spmm(self.neighbours, self.last(hidden))


def _language(model: nn.Module, words: int, size: int, length: int) -> Workload:
    def draw() -> tuple[Tensor, Tensor]:
        tokens = torch.randint(1, 9, (size, length + 1)).cumsum(1) % words
        return tokens[:, :-1], tokens[:, 1:].flatten()

    return Workload(model, nn.CrossEntropyLoss(), draw)


def transformer(
    words: int,
    width: int,
    depth: int,
    size: int,
    length: int,
    dropout: float = 0,
    saves: bool = False,
) -> Workload:
    return _language(Transformer(words, width, depth, dropout, saves), words, size, length)


def cnn() -> Workload:
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(800, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    return classification(model, 64, 1, 28, 28, signal=0.3)


def resnet() -> Workload:
    from torchvision.models import resnet18

    return classification(resnet18(), 8, 3, 64, 64)


def embedding(rows: int = 500_000) -> Workload:
    model = nn.Sequential(nn.Embedding(rows, 64, sparse=True), nn.Flatten(), nn.Linear(512, 2))

    def draw() -> tuple[Tensor, Tensor]:
        ids = torch.randint(rows, (256, 8))
        return ids, ids[:, 0] % 2

    return Workload(model, nn.CrossEntropyLoss(), draw)


def graph(nodes: int = 600) -> Workload:
    neighbours = ((torch.rand(nodes, nodes) < 4 / nodes) + torch.eye(nodes)).div(5).to_sparse()
    batch = torch.randn(nodes, 64), torch.randint(7, (nodes,))
    return Workload(GraphNetwork(neighbours), nn.CrossEntropyLoss(), lambda: batch)


class Job(NamedTuple):
    build: Callable[[], Workload]
    steps: int
    optimizer: Callable[..., Any] = partial(torch.optim.AdamW, lr=1e-3)


JOBS = {
    "cnn": Job(cnn, 1000),
    "transformer": Job(partial(transformer, 100, 64, 2, 16, 64, dropout=0.1), 1000),
    "resnet18": Job(resnet, 150),
    "sequences-2048": Job(partial(transformer, 256, 128, 4, 4, 2048), 50),
    "vocabulary-50000": Job(partial(transformer, 50_000, 128, 2, 8, 128), 50),
    "checkpointed": Job(partial(transformer, 256, 128, 16, 8, 256, saves=True), 50),
    "embedding": Job(embedding, 1000, partial(torch.optim.SGD, lr=0.1)),
    "lstm": Job(lambda: _language(Recurrent(500, 64), 500, 20, 35), 1000),
    "graph": Job(graph, 1000),
}
