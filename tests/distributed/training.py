"""Models, batches and a loop that one process and a job of two run alike."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn

from cockpit import quantities as q

STEPS = 3
EQUAL, UNEQUAL = (4, 4), (3, 7)


def cnn():
    return nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 3)
    )


def normalised():
    return nn.Sequential(nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), *cnn()[1:])


class Tagger(nn.Module):
    """Its output is a view inside a dict, and it has a layer that never runs."""

    def __init__(self):
        super().__init__()
        self.inner, self.head, self.spare = nn.Linear(4, 5), nn.Linear(5, 3), nn.Linear(2, 2)

    def forward(self, x):
        return {"nothing": None, "logits": self.head(self.inner(x[:, 0]).tanh())}


def seeded(make):
    torch.manual_seed(0)
    return make().double()


def batch(step, rank, sizes):
    generator = torch.Generator().manual_seed(100 * step + rank)
    x = torch.randn(sizes[rank], 1, 4, 4, generator=generator, dtype=torch.float64)
    ids = [1000 * rank + row for row in range(len(x))]
    return x * (1 + rank), torch.randint(3, (len(x),), generator=generator), ids


def joined_batch(step, sizes):
    (x0, y0, ids0), (x1, y1, ids1) = (batch(step, rank, sizes) for rank in range(2))
    return torch.cat([x0, x1]), torch.cat([y0, y1]), ids0 + ids1


def cross_entropy(model, x, y):
    output = model(x)
    if isinstance(output, dict):
        return F.cross_entropy(output["logits"].mT, y[:, None].expand(-1, 4))
    return F.cross_entropy(output, y)


def penalised(model, x, y):
    return cross_entropy(model, x, y) + 0.05 * sum(p.square().sum() for p in model.parameters())


def every_quantity():
    """The full configuration, with the variants that take other routes."""
    others = [kind for kind in q.configuration("full") if kind.key != "hist_2d"]
    known = {quantity.key for quantity in others}
    further = (q.Activations, q.BatchSharpness, q.CABS, q.EarlyStopping, q.HessSpectrum)
    further += (q.MeanGSNR, q.NoiseScale, q.SampleInfluence, q.Stability, q.UpdateRatio)
    return [*others, q.GradHist2d(per_tensor=True), *(k for k in further if k.key not in known)]


def attentive():
    layers = (nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True) for _ in range(2))
    return nn.Sequential(nn.Flatten(1, 2), *layers, nn.Flatten(), nn.Linear(16, 3))


def train(model, optimizer, cockpit, micro_batches, loss_of=cross_entropy, steps=range(STEPS)):
    """`micro_batches(step)` lists them; the loss is the mean of theirs."""
    for step in steps:
        optimizer.zero_grad()
        parts = micro_batches(step)
        for index, (x, y, ids) in enumerate(parts):
            last = index == len(parts) - 1
            with nullcontext() if last else getattr(model, "no_sync", nullcontext)():
                loss = loss_of(model, x, y) / len(parts)
                with cockpit(step, {"sample_ids": ids}, last) if cockpit else nullcontext():
                    loss.backward()
        optimizer.step()


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.05)


def halves(x, y, ids):
    return [(x[:2], y[:2], ids[:2]), (x[2:], y[2:], ids[2:])]
