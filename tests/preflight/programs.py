"""Small training programs, as the arguments of `preflight`."""

from functools import cache
from itertools import pairwise

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from cockpit.data import load_digits


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Net(nn.Module):
    """Layers by name, and `forward(self, *inputs)` as a function."""

    def __init__(self, forward, **layers):
        super().__init__()
        for name, layer in layers.items():
            setattr(self, name, layer)
        self.forward = forward.__get__(self)


def mlp(*widths, activation=nn.ReLU):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


@cache
def digits():
    train = load_digits().train
    return train.images.flatten(1), train.labels


def table(rows=256, columns=4, seed=0):
    """Standard features, and a target to which each contributes."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, columns, generator=generator)
    x = (x - x.mean(0)) / x.std(0)
    y = x.sum(1, keepdim=True) + 0.3 * torch.randn(rows, 1, generator=generator)
    return x, (y - y.mean()) / y.std()


def tokens(rows=256, length=8, alphabet=12):
    """Sequences that count up in steps of 1, 2 or 3, with a wrong token here and there."""
    generator = torch.Generator().manual_seed(0)
    start = torch.randint(alphabet, (rows, 1), generator=generator)
    stride = torch.randint(1, 4, (rows, 1), generator=generator)
    slips = torch.rand(rows, length, generator=generator) < 0.05
    return (start + stride * torch.arange(length) + 5 * slips) % alphabet, stride.flatten() - 1


def loader(*tensors, size=32, shuffle=True, **options):
    return DataLoader(TensorDataset(*tensors), size, shuffle=shuffle, **options)


def batches(*tensors, size=32):
    return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))


def program(model, lossfunc, data, optimizer=torch.optim.Adam, lr=3e-3, **options):
    return model, lossfunc, data, optimizer(model.parameters(), lr=lr, **options)


def classifier(model=None, data=None, **options):
    data = batches(*digits()) if data is None else data
    return program(model or mlp(64, 32, 10), nn.CrossEntropyLoss(), data, **options)


def regressor(model=None, data=None, **options):
    data = batches(*table()) if data is None else data
    return program(model or mlp(4, 16, 1), nn.MSELoss(), data, **options)


def alarms(outcome):
    return [finding for finding in outcome.findings if finding.severity != "info"]
