import torch
import torch.nn.functional as F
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


class FusedLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, y):
        ctx.save_for_backward(logits.softmax(1) - F.one_hot(y, 3))
        return F.cross_entropy(logits, y, reduction="none")

    @staticmethod
    def backward(ctx, seed):
        return ctx.saved_tensors[0] * seed[:, None], None


def mlp(activation=nn.Tanh, outputs=3):
    return nn.Sequential(nn.Linear(4, 6), activation(), nn.Linear(6, outputs))


def weight(*shape):
    return nn.Parameter(torch.randn(*shape) / 2)


def tokens(size=5, length=4, words=7):
    return lambda: (torch.randint(words, (size, length)), torch.randint(3, (size,)))
