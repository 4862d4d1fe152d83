import torch
from torch import nn


class Net(nn.Module):
    """A module from its forward function and its parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp(activation=nn.Tanh, outputs=3):
    return nn.Sequential(nn.Linear(4, 6), activation(), nn.Linear(6, outputs))


def weight(*shape):
    return nn.Parameter(torch.randn(*shape) / 2)


def tokens(size=5, length=4, words=7):
    return lambda: (torch.randint(words, (size, length)), torch.randint(3, (size,)))
