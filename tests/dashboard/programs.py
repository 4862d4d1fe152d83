"""A small training, and the same one by hand in float64. As a module, torchrun runs it."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from cockpit import Cockpit

STEPS, RATE, ROWS = 12, 0.1, 32


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3))


def batch(step):
    inputs = torch.randn(ROWS, 6, generator=torch.Generator().manual_seed(step))
    return inputs, inputs[:, :3].argmax(1)


def brute_force():
    """For each step the loss, and for each layer the norm of its gradient and of its weights."""
    model, losses, gradients, weights = network().double(), [], [], []
    layers = [list(layer.parameters()) for layer in model[::2]]
    for step in range(STEPS):
        inputs, targets = batch(step)
        model.zero_grad()
        loss = F.cross_entropy(model(inputs.double()), targets)
        loss.backward()
        losses.append(loss.item())
        with torch.no_grad():
            gradients.append(
                [sum(p.grad.square().sum() for p in ps).item() ** 0.5 for ps in layers]
            )
            weights.append([sum(p.square().sum() for p in ps).item() ** 0.5 for ps in layers])
            for parameter in model.parameters():
                parameter -= RATE * parameter.grad
    return losses, gradients, weights


def train(path, model, parts=1, precision=None, rows=slice(None)):
    """Under default settings, on `rows` of each batch, in so many micro-batches."""
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=precision is torch.float16)
    cockpit = Cockpit(model, path)
    for step in range(STEPS):
        optimizer.zero_grad()
        with cockpit(step):
            for inputs, targets in zip(*(t[rows].chunk(parts) for t in batch(step)), strict=True):
                with torch.autocast("cpu", precision, enabled=precision is not None):
                    loss = F.cross_entropy(model(inputs), targets) / parts
                scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    cockpit.close()
    return path


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(
        sys.argv[1],
        nn.parallel.DistributedDataParallel(network()),
        rows=slice(dist.get_rank(), None, 2),
    )
    dist.destroy_process_group()
