"""Training on the simulated device."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn

from tests.devices.simulator import NAME
from tests.measuring.cases.parts import Net

WORDS = 1000


def _attention(block, x):
    heads = block.joined(x).unflatten(-1, (3, -1, 16)).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=True)
    return block.out(mixed.transpose(1, 2).flatten(2))


def _block(width):
    return Net(
        lambda b, x: (x := x + _attention(b, b.first(x))) + b.mlp(b.second(x)),
        first=nn.LayerNorm(width),
        joined=nn.Linear(width, 3 * width),
        out=nn.Linear(width, width),
        second=nn.LayerNorm(width),
        mlp=nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1)
        ),
    )


def _logits(model, tokens):
    x = model.words(tokens) + model.places(torch.arange(tokens.shape[1], device=tokens.device))
    return F.linear(model.norm(model.blocks(x)), model.words.weight)


def transformer(width, length, depth=2, rows=16):
    """A language model in GPT-2's form, and a function that draws its next batch."""
    model = Net(
        _logits,
        words=nn.Embedding(WORDS, width),
        places=nn.Embedding(64, width),
        blocks=nn.Sequential(*(_block(width) for _ in range(depth))),
        norm=nn.LayerNorm(width),
    )
    nn.init.normal_(model.words.weight, std=0.02)

    def batch():
        text = torch.randint(WORDS, (rows, length + 1), device=NAME)
        return text[:, :-1].clone(), text[:, 1:].clone()

    return model.to(NAME), batch


def take_step(model, optimizer, cockpit, step, batch):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())
    with cockpit(step) if cockpit else nullcontext():
        loss.backward()
    optimizer.step()
