"""A run that uses every kind of state. As a program, it stalls at a step until it is killed."""

import random
import sys
import threading

import numpy as np
import torch
from torch import nn

from cockpit.runners.problems import Data, Samples
from cockpit.runners.scheduled_runner import ScheduleCockpitRunner
from tests.runners.running import LR, blobs, run, tiny_problem


def noisy_data(_):
    def transform(inputs):
        return inputs + 0.1 * (random.random() + np.random.normal() + torch.rand_like(inputs))

    return Data(Samples(*blobs(), transform, shuffle=True), blobs(10, 1), blobs(10, 2))


def network():
    # A bias before BatchNorm gets only rounding errors as its gradient, and Adam would follow them.
    return nn.Sequential(
        nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh(), nn.Dropout(0.2), nn.Linear(5, 3)
    )


def train(output_dir, after_step=lambda step: None, **options):
    """Three epochs of three steps."""
    runner = ScheduleCockpitRunner(torch.optim.Adam, LR)
    options = {
        "num_epochs": 3,
        "lr": np.float64(0.05),
        "lr_schedule": lambda _: lambda epoch: 0.5**epoch,
        "track_interval": 1,
        "train_log_interval": 1,
        "plot_schedule": after_step,
        "show_plots": False,
        "save_final_plot": False,
        **options,
    }
    problem = tiny_problem(network=network, data=noisy_data, l2_reg=0.01)
    return run(runner, problem, output_dir, **options), runner


def stall(step):
    if step == 4:
        print("stalled", flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    train(sys.argv[1], stall)
