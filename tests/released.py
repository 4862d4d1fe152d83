"""The program that wrote tests/fixtures/0.1.0, with that release."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

FOLDER = Path(__file__).parent / "fixtures" / "0.1.0"


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 3))
    return model, torch.optim.SGD(model.parameters(), 0.1)


def batch(step):
    x = torch.randn(16, 6, generator=torch.Generator().manual_seed(step))
    return x, x[:, :3].argmax(1)


def train(cockpit, model, optimizer, steps, spoiled=None):
    for step in steps:
        torch.manual_seed(step)
        x, y = batch(step)
        if step == spoiled:
            x[2, 4] = torch.nan
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        with cockpit(step):
            loss.backward()
        optimizer.step()
