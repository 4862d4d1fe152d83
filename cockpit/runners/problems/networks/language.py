"""Character-level language models. Both map tokens (B, T) to logits (B, T, vocabulary)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

State = tuple[Tensor, Tensor]


class CharRNN(nn.Module):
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
