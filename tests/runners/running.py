"""Quiet runs, and problems that are small enough to check by hand."""

import torch
from torch import nn

from cockpit.quantities import Loss
from cockpit.runners.problems import Data, Problem
from cockpit.runners.scheduled_runner import ScheduleCockpitRunner

LR = {"lr": {"type": float}}


def sgd_runner(quantities=(Loss,), **options):
    return ScheduleCockpitRunner(torch.optim.SGD, LR, quantities, **{"plot": False, **options})


def run(runner, problem, output_dir=None, lr=0.1, **options):
    files = {"no_logs": True} if output_dir is None else {"output_dir": output_dir}
    defaults = {"argv": [], "progress": False, "device": "cpu", "hyperparams": {"lr": lr}}
    return runner.run(problem, **{**defaults, **files, **options})


def blobs(count=24, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 4, generator=generator, dtype=dtype)
    return inputs, inputs[:, :3].argmax(1)


def tiny_net():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def tiny_problem(**changes):
    fields = {
        "name": "tiny",
        "network": tiny_net,
        "data": lambda _: Data(blobs(), blobs(10, 1), blobs(10, 2)),
        "batch_size": 8,
        "num_epochs": 2,
    }
    return Problem(**{**fields, **changes})
