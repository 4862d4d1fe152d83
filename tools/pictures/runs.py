"""Small runs, sound and sick, whose instruments the docs show."""

import math
from collections import OrderedDict
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from cockpit import Cockpit, quantities
from cockpit.data import Split, Splits, load_digits
from cockpit.demo import evaluate

_INTERVAL = 8


@dataclass(frozen=True)
class Digits:
    """A classifier of the embedded digits. With these defaults it is a sound MLP."""

    steps: int = 321
    rate: float = 0.1
    # The rate's factor per step.
    decay: float = 1.0
    adam: bool = False
    batch: int = 64
    widths: tuple[int, ...] = (32, 32)
    activation: str = "ReLU"
    input_scale: float = 1.0
    # The share of the training images that alone are 20 times too large.
    unscaled: float = 0.0
    examples: int | None = None
    wrong_labels: float = 0.0
    # Where given, the second layer's bias and the hidden weights' deviation at the start.
    bias: float | None = None
    deviation: float | None = None
    first_layer_left_out: bool = False
    # A transformer over the rows of the image, with "plain" or "normalised" queries and keys.
    attention: str | None = None

    def train(self, log: Path) -> None:
        torch.manual_seed(0)
        data, model = self._data(), self._model()
        weights = list(model.parameters())[2 if self.first_layer_left_out else 0 :]
        optimizer = (torch.optim.Adam if self.adam else torch.optim.SGD)(weights, lr=self.rate)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, self.decay)
        cockpit = Cockpit(model, log, _INTERVAL, quantities=self._tracked(), optimizer=optimizer)
        with closing(cockpit):
            for step in range(self.steps):
                if step % 16 == 0:
                    cockpit.log(step, **evaluate(model, data))
                images, labels = data.train.sample(self.batch)
                optimizer.zero_grad()
                loss = functional.cross_entropy(model(images), labels)
                with cockpit(step):
                    loss.backward()
                optimizer.step()
                scheduler.step()

    def _data(self) -> Splits:
        data = load_digits()
        data = Splits(*(Split(part.images * self.input_scale, part.labels) for part in data))
        images, labels = data.train.images[: self.examples], data.train.labels[: self.examples]
        is_wrong = torch.rand(len(labels)) < self.wrong_labels
        wrong = (labels + torch.randint_like(labels, 1, 10)) % 10
        if self.unscaled:
            images[: int(self.unscaled * len(images))] *= 20
        return data._replace(train=Split(images, torch.where(is_wrong, wrong, labels)))

    def _model(self) -> nn.Module:
        if self.attention:
            return _Transformer(normalised=self.attention == "normalised")
        layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
        for number, (before, after) in enumerate(pairwise((64, *self.widths)), 1):
            layers[f"fc{number}"] = linear = nn.Linear(before, after)
            layers[f"{self.activation.lower()}{number}"] = getattr(nn, self.activation)()
            if self.deviation is not None:
                nn.init.normal_(linear.weight, std=self.deviation)
            if self.bias is not None and number == 2:
                nn.init.constant_(linear.bias, self.bias)
        return nn.Sequential(OrderedDict(**layers, head=nn.Linear(self.widths[-1], 10)))

    def _tracked(self) -> list:
        if self.attention:
            return [quantities.AttentionLogits]
        at_both_ends = self.steps - 1
        further = [
            *(quantities.CABS(), quantities.EarlyStopping(), quantities.Activations()),
            *(quantities.BatchSharpness(), quantities.Stability(), quantities.Alpha(3)),
            quantities.SampleInfluence(count=8),
            quantities.HessSpectrum(at_both_ends),
            quantities.GradHist2d(at_both_ends, per_tensor=True),
        ]
        return list({q.key: q for q in [*quantities.configuration("full"), *further]}.values())


class _Attention(nn.Module):
    def __init__(self, width: int, normalised: bool) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out, self.normalised = nn.Linear(width, width), normalised

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        if self.normalised:
            q, k = (functional.layer_norm(part, part.shape[-1:]) for part in (q, k))
        return x + self.out(functional.scaled_dot_product_attention(q, k, v))


class _Transformer(nn.Module):
    def __init__(self, normalised: bool, width: int = 32) -> None:
        super().__init__()
        self.embed, self.position = nn.Linear(8, width), nn.Parameter(torch.randn(8, width))
        self.blocks = nn.Sequential(*(_Attention(width, normalised) for _ in range(3)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        rows = self.blocks(self.embed(images.squeeze(1)) + self.position)
        return self.head(self.norm(rows).mean(1))


@dataclass(frozen=True)
class Valley:
    """A linear regression with two weights, along which the curvature is 10 and 1."""

    rate: float

    def train(self, log: Path) -> None:
        torch.manual_seed(0)
        model = nn.Linear(2, 1, bias=False)
        nn.init.ones_(model.weight)
        inputs = torch.tensor([[math.sqrt(10), 0.0], [0.0, 1.0]])
        optimizer = torch.optim.SGD(model.parameters(), lr=self.rate)
        tracked = [quantities.Parameters]
        with closing(Cockpit(model, log, 1, quantities=tracked, diagnosis=False)) as cockpit:
            for step in range(30):
                optimizer.zero_grad()
                with cockpit(step):
                    model(inputs).square().mean().backward()
                optimizer.step()


_ATTENTION = Digits(attention="normalised", adam=True)
RUNS: dict[str, Digits | Valley] = {
    "sound": Digits(),
    "low_rate": Digits(rate=0.001),
    "high_rate": Digits(rate=1.2),
    "climbing_rate": Digits(decay=1.011),
    "collapsing_rate": Digits(decay=0.95),
    "tiny_batch": Digits(batch=4),
    "large_batch": Digits(batch=256),
    "tiny_batch_start": Digits(steps=65, batch=4),
    "large_batch_start": Digits(steps=65, batch=256),
    "large_inputs": Digits(input_scale=100, rate=0.001),
    "sigmoids": Digits(widths=(32,) * 5, activation="Sigmoid"),
    "dead": Digits(bias=-1.0),
    "tanh": Digits(activation="Tanh"),
    "saturated": Digits(activation="Tanh", deviation=1.0),
    "memorising": Digits(steps=641, rate=0.2, examples=256, wrong_labels=0.3),
    "unscaled_images": Digits(steps=49, unscaled=0.03),
    "left_out": Digits(first_layer_left_out=True),
    "attention": _ATTENTION,
    "attention_growth": replace(_ATTENTION, attention="plain"),
    "valley": Valley(0.08),
    "zigzag": Valley(0.195),
}
