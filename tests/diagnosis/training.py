"""A small training loop whose every line can be got wrong."""

from contextlib import nullcontext
from functools import cache

import torch
from torch import nn
from torch.nn import functional as F

from cockpit import Cockpit
from cockpit.data import load_digits
from cockpit.quantities import Loss


@cache
def digits():
    """Standardised rows and labels: 1,000 to train on and 200 held out."""
    data = load_digits().train
    x, y = data.images.flatten(1), data.labels
    x = (x - x.mean()) / x.std()
    return x[:1000], y[:1000], x[1000:1200], y[1000:1200]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp(*middle, activation=nn.ReLU, outputs=10):
    """`middle` goes between the activation and the last layer, from index 2."""
    return nn.Sequential(nn.Linear(64, 32), activation(), *middle, nn.Linear(32, outputs))


def ordinary(run, loss):
    run.optimizer.zero_grad()
    run.backward(loss())
    run.optimizer.step()


class Training:
    def __init__(
        self,
        model=mlp,
        lossfunc=F.cross_entropy,
        optimizer=lambda model: torch.optim.Adam(model.parameters(), 0.01),
        body=ordinary,
        data=lambda *parts: parts,
        schedule=None,
        prepare=lambda model: None,
        evaluate=None,
        shuffle=True,
        observed=True,
        steps=14,
        **options,
    ):
        torch.manual_seed(0)
        self.model, self.lossfunc, self.body, self.evaluate = model(), lossfunc, body, evaluate
        self.optimizer = optimizer(self.model)
        self.schedule = schedule and schedule(self.optimizer)
        prepare(self.model)
        self.x, self.y, self.held_x, self.held_y = data(*digits())
        self.shuffle, self.step, self.steps, self.losses = shuffle, 0, steps, []
        defaults = {"quantities": [Loss], "track_interval": 10**6, "strict": True}
        options = {**defaults, "optimizer": self.optimizer, **options}
        if options.pop("hide_optimizer", False):
            del options["optimizer"]
        self.cockpit = Cockpit(self.model, **options) if observed else None

    def loss(self):
        start, size = 32 * len(self.losses), len(self.x)
        rows = (
            torch.randint(size, (32,)) if self.shuffle else torch.arange(start, start + 32) % size
        )
        self.batch = self.x[rows], self.y[rows]
        loss = self.lossfunc(self.model(self.batch[0]), self.batch[1])
        self.losses.append(loss.item())
        return loss

    def backward(self, loss, last=True):
        with self.cockpit(self.step, last=last) if self.cockpit else nullcontext():
            loss.backward()

    def train(self, steps=None):
        for _ in range(steps or self.steps):
            self.body(self, self.loss)
            if self.schedule:
                self.schedule.step()
            self.step += 1
            if self.evaluate and self.step % max(5, self.steps // 12) == 0:
                self.evaluate(self)
        return self

    def findings(self):
        self.cockpit.close()
        return self.cockpit.diagnose()


def validating(phase="validation", before=nn.Module.eval, after=nn.Module.train, logs=True):
    def evaluate(run):
        before(run.model)
        named = run.cockpit and phase
        with run.cockpit.evaluating(run.step, phase) if named else nullcontext(), torch.no_grad():
            loss = run.lossfunc(run.model(run.held_x), run.held_y)
        if run.cockpit and logs:
            run.cockpit.log(run.step, valid_loss=loss)
        after(run.model)

    return evaluate
