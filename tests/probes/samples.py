"""Odd tensors and models that every probe must cope with."""

import warnings

import torch
from torch import nn


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class TwoTowers(nn.Module):
    """Takes a dict and a keyword, and returns a dict with a tuple in it."""

    def __init__(self):
        super().__init__()
        self.words, self.image = nn.Embedding(7, 4), nn.Linear(5, 4)

    def forward(self, batch, *, labels=None):
        towers = self.words(batch["ids"]).mean(1), self.image(batch["pixels"])
        score = (towers[0] * towers[1]).sum(1)
        loss = None if labels is None else (score - labels).square().mean()
        return {"loss": loss, "towers": towers}


class InAList(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.blocks = nn.Linear(3, 2), [nn.Linear(3, 3), nn.BatchNorm1d(3)]

    def forward(self, x):
        return self.head(self.blocks[1](self.blocks[0](x)))


def two_towers_batch():
    return {"ids": torch.randint(7, (6, 3)), "pixels": torch.randn(6, 5)}


def odd_tensors():
    dense = torch.tensor([[0.0, 1.5, 0.0], [-2.0, 0.0, 4.0]])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # some of these kinds are in beta
        return {
            "empty": torch.empty(0, 3),
            "scalar": torch.tensor(2.5),
            "integer": dense.long(),
            "unsigned": dense.abs().to(torch.uint16),
            "bool": dense > 0,
            "complex": torch.complex(dense, dense.flip(0)),
            "conjugate": torch.complex(dense, dense.flip(0)).conj(),
            "coo": dense.to_sparse(),
            "csr": dense.to_sparse_csr(),
            "half": dense.half(),
            "bfloat16": dense.bfloat16(),
            "float8": dense.to(torch.float8_e4m3fn),
            "meta": dense.to("meta"),
            "expanded": dense[:1].expand(4, 3),
            "jagged": torch.nested.nested_tensor([dense, dense[:1]], layout=torch.jagged),
        }
