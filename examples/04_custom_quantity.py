"""Add a quantity of your own, and an instrument that shows it."""

import argparse
from pathlib import Path

import torch
from torch import nn

from cockpit import Cockpit
from cockpit.data import load_digits
from cockpit.demo import digits_cnn
from cockpit.instruments import Axis, Chart, Instrument, Readings, Rule
from cockpit.quantities import Projections, Quantity, Step, configuration


class Dissent(Quantity):
    """The share of samples with gₙ · g < 0, whose loss a small step along −g would raise."""

    key = "dissent"
    needs = (Projections,)

    def compute(self, step: Step) -> float:
        return float((step[Projections] < 0).double().mean())


class DissentGauge(Instrument):
    title = "Samples against the gradient"
    keys = (Dissent.key,)

    def prepare(self, run: Readings) -> Chart:
        dissent = run.series(Dissent.key)
        marks = [Rule(0.5, label="half of the batch"), *dissent.marks()]
        axis = Axis("share of the batch", scale="linear", ticks="percent")
        return Chart(marks, run.step_axis, axis, readout=f"{dissent.values[-1]:.0%}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--out", type=Path, default="runs/custom_quantity")
args = parser.parse_args()

torch.manual_seed(0)
data, model, lossfunc = load_digits(), digits_cnn(), nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
cockpit = Cockpit(
    [model, lossfunc],
    args.out / "dissent",
    track_interval=2,
    quantities=[*configuration("economy"), Dissent],
    instruments=[DissentGauge],
    optimizer=optimizer,
)

for step in range(args.steps):
    images, labels = data.train.sample(64)
    optimizer.zero_grad()
    loss = lossfunc(model(images), labels)
    with cockpit(step):
        loss.backward()
    optimizer.step()

cockpit.close()
cockpit.plot(show_plot=False, save_plot=True)
print(f"Wrote dissent.json and both screens to {args.out}; the gauge is in dissent__secondary.png")
