"""The networks that the programs share, and ways to initialise them."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.corpus.datasets import ALPHABET, CONTEXT

Layer = Callable[[], nn.Module]


def mlp(
    *widths: int, activation: Layer = nn.ReLU, dropout: float = 0, batch_norm: bool = False
) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths[:-1]):
        layers.append(nn.Linear(inputs, outputs))
        layers += [nn.BatchNorm1d(outputs)] if batch_norm else []
        layers.append(activation())
        layers += [nn.Dropout(dropout)] if dropout else []
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


def cnn(*channels: int, activation: Layer = nn.ReLU, batch_norm: bool = True) -> nn.Sequential:
    """For images of any size, and ten classes."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((1, *channels)):
        stride = 2 if inputs == 1 else 1
        layers.append(nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=not batch_norm))
        layers += [nn.BatchNorm2d(outputs)] if batch_norm else []
        layers.append(activation())
    pooled = [nn.AdaptiveAvgPool2d(3), nn.Flatten()]
    return nn.Sequential(*layers, *pooled, nn.Linear(9 * channels[-1], 10))


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.bn1, self.bn2 = (nn.BatchNorm2d(channels) for _ in range(2))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x
        return self.relu(out)


def resnet(block: type[Residual] = Residual) -> nn.Sequential:
    return inserted(cnn(8), 3, block(8))


class Transformer(nn.Module):
    """PyTorch's encoder: a language model or, with `outputs`, a classifier of the sequence."""

    def __init__(
        self, outputs: int | None = None, dropout: float = 0.1, batch_first: bool = True
    ) -> None:
        super().__init__()
        self.causal = outputs is None
        self.embedding = nn.Embedding(ALPHABET, 32)
        self.position = nn.Parameter(0.1 * torch.randn(CONTEXT, 32))
        layer = nn.TransformerEncoderLayer(32, 2, 64, dropout, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.head = nn.Linear(32, outputs or ALPHABET)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.position
        if not self.causal:
            return self.head(self.encoder(x).mean(1))
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, dtype=x.dtype)
        return self.head(self.encoder(x, mask, is_causal=True))


class Attention(nn.Module):
    def __init__(self, width: int, first_hidden: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("hidden", torch.ones(CONTEXT, CONTEXT).triu(first_hidden).bool())

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        hidden = self.hidden[: x.shape[1], : x.shape[1]]
        scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(hidden, -math.inf)
        return self.out(scores.softmax(-1) @ v)


class TransformerBlock(nn.Module):
    def __init__(self, width: int, first_hidden: int) -> None:
        super().__init__()
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = Attention(width, first_hidden)
        self.mlp = mlp(width, 2 * width, width, activation=nn.GELU)[1:]

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.ln1(x))
        return x + self.mlp(self.ln2(x))


class GPT(nn.Module):
    """Written out, with GPT-2's initialisation and tied embeddings."""

    def __init__(self, width: int = 32, first_hidden: int = 1) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(ALPHABET, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(TransformerBlock(width, first_hidden) for _ in range(2)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, ALPHABET, bias=False)
        self.head.weight = self.tokens.weight
        initialised(self, lambda weight: weight.normal_(std=0.02))
        nn.init.normal_(self.positions.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        return self.head(self.norm(self.blocks(x)))


class RowReader(nn.Module):
    """An LSTM that reads a digit row by row."""

    def __init__(self, batch_first: bool = True) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 32, batch_first=batch_first), nn.Linear(32, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.lstm(images[:, 0])[0][:, -1])


class Recurrent(nn.Module):
    """A recurrent layer that keeps the width, and returns its outputs alone."""

    def __init__(self, kind: type[nn.GRU | nn.LSTM], bidirectional: bool = False) -> None:
        super().__init__()
        units = 16 if bidirectional else 32
        self.rnn = kind(32, units, batch_first=True, bidirectional=bidirectional)

    def forward(self, x: Tensor) -> Tensor:
        return self.rnn(x)[0]


class TimeConvolution(nn.Module):
    """A residual block over five positions, of which `ahead` come later."""

    def __init__(self, ahead: int = 0) -> None:
        super().__init__()
        self.conv, self.padding = nn.Conv1d(32, 32, 5), (4 - ahead, ahead)

    def forward(self, x: Tensor) -> Tensor:
        return x + F.gelu(self.conv(F.pad(x.mT, self.padding))).mT


def token_model(*body: nn.Module, outputs: int = ALPHABET) -> nn.Sequential:
    return nn.Sequential(nn.Embedding(ALPHABET, 32), *body, nn.Linear(32, outputs))


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True)


class PaddedEncoder(Transformer):
    """A classifier that is given an attention mask, and should use it in two places."""

    def __init__(self, in_attention: bool = True, in_pooling: bool = True) -> None:
        super().__init__(outputs=1)
        self.in_attention, self.in_pooling = in_attention, in_pooling

    def forward(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.position[: tokens.shape[1]]
        x = self.encoder(x, src_key_padding_mask=attention_mask == 0 if self.in_attention else None)
        return self.head(masked_mean(x, attention_mask) if self.in_pooling else x.mean(1))


class Autoencoder(nn.Module):
    """A variational one, for flat images. It returns the reconstruction and the posterior."""

    def __init__(self, pixels: int) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp(pixels, 64, 16), mlp(8, 64, pixels)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        noise = torch.randn_like(mean) * (log_variance / 2).exp() if self.training else 0
        return self.decoder(mean + noise), mean, log_variance


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, down_std: float) -> None:
        super().__init__()
        self.base = base
        self.lora_a = nn.Parameter(down_std * torch.randn(4, base.in_features))
        self.lora_b = nn.Parameter(torch.zeros(base.out_features, 4))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + x @ self.lora_a.T @ self.lora_b.T


def with_lora(model: nn.Module, down_std: float = 0.1) -> nn.Module:
    for parent in list(model.requires_grad_(False).modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, LoRA(child, down_std))
    return model


class Apply(nn.Module):
    """A line of someone's `forward`."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class Checkpointed(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(super().forward, x, use_reentrant=False)


class PlainList(nn.Module):
    """Layers in a list where an `nn.ModuleList` belongs."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = list(layers)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


def inserted(model: nn.Sequential, index: int, layer: nn.Module) -> nn.Sequential:
    return model.insert(index, layer)


def initialised(model: nn.Module, fill: Callable[[Tensor], object]) -> nn.Module:
    """With `fill` applied to each linear and convolutional weight, and their biases at zero."""
    for layer in model.modules():
        if isinstance(layer, (nn.Linear, nn.Conv2d)):
            fill(layer.weight.data)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return model


def filled(model: nn.Module, values: dict[str, float]) -> nn.Module:
    for name, value in values.items():
        nn.init.constant_(model.get_parameter(name), value)
    return model
