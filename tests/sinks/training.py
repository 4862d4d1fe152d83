"""A short run that draws from every global generator."""

import math
import random

import numpy as np
import torch
from torch import nn

from cockpit import Cockpit, read_log
from cockpit.log import Log
from cockpit.sinks import Sinks


def train(sinks, steps=range(8), path="run", after_step=lambda step: None, **options):
    """The log, and all that training has left behind."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.1), nn.Linear(6, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"quantities": "economy", "optimizer": optimizer, "diagnosis": False} | options
    cockpit = Cockpit(model, path, 2, sinks=sinks, **options)
    for step in steps:
        x = torch.randn(8, 4) + random.random() + np.random.rand()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), (x[:, 0] > 1).long())
        with cockpit(step):
            loss.backward()
        optimizer.step()
        after_step(step)
    cockpit.log(step + 1, valid_loss=0.5, **{"odd [name]%": float("nan")})
    cockpit.events.checkpoint(step + 1, "<b>last</b>.pt")
    cockpit.close()
    draws = [random.random(), np.random.rand(), torch.rand(()).item()]
    return path and read_log(path), [*(p.tolist() for p in model.parameters()), draws]


def curve(log, key):
    return dict(zip(*log.series(key), strict=True))


def send_an_infinite_noise_scale(sink):
    """As where the gradient cannot be told from zero, and then a finite one."""
    sinks = Sinks(sink)
    sinks.open(Log())
    for step, (value, high) in enumerate([(math.inf, math.inf), (30.0, 50.0)]):
        note = {"method": ["estimate"], "interval": [20.0, high]}
        sinks.write(
            {"step": step, "values": {"noise_scale": value}, "notes": {"noise_scale": note}}
        )
    sinks.close()
