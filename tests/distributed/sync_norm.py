"""PyTorch's own SyncBatchNorm on the CPU, for which it has no kernels."""

from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from cockpit.threads import replaced


def rows(x):
    return x.movedim(1, -1).flatten(0, -2)


def stats(x, eps):
    variance, mean = torch.var_mean(rows(x), 0, correction=0)
    return mean, (variance + eps).rsqrt()


def gather_stats_with_counts(x, means, inverse_stds, running_mean, running_var, rate, eps, counts):
    shares = counts / counts.sum()
    mean = shares @ means
    variance = shares @ (inverse_stds**-2 - eps + (means - mean) ** 2)
    running_mean.lerp_(mean, rate)
    running_var.lerp_(variance * counts.sum() / (counts.sum() - 1), rate)
    return mean, (variance + eps).rsqrt()


def elemt(x, weight, bias, mean, inverse_std, eps):
    return ((x.movedim(1, -1) - mean) * inverse_std * weight + bias).movedim(-1, 1).clone()


def backward_reduce(dy, x, mean, inverse_std, *_):
    total, by_input = rows(dy).sum(0), (rows(dy) * (rows(x) - mean)).sum(0)
    return total, by_input, by_input * inverse_std, total


def backward_elemt(dy, x, mean, inverse_std, weight, total, by_input, counts):
    shared = (total + (x.movedim(1, -1) - mean) * inverse_std**2 * by_input) / counts.sum()
    return ((dy.movedim(1, -1) - shared) * inverse_std * weight).movedim(-1, 1)


class OnTheCpu(nn.SyncBatchNorm):
    def forward(self, x):
        with replaced(torch._C, "_get_privateuse1_backend_name", lambda: "cpu"):
            return super().forward(x)


@contextmanager
def kernels():
    with ExitStack() as stack:
        for kernel in (stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt):
            stack.enter_context(replaced(torch, f"batch_norm_{kernel.__name__}", kernel))
        yield


def network():
    """Outside of a job its layers are plain BatchNorms."""
    return nn.Sequential(
        *(nn.Conv2d(1, 2, 3, bias=False), OnTheCpu(2), nn.Tanh(), nn.Flatten()),
        *(nn.Linear(8, 6, bias=False), OnTheCpu(6), nn.ReLU(inplace=True), nn.Linear(6, 3)),
    )
