"""Give each quantity a schedule that suits its cost."""

import argparse
from pathlib import Path

import torch
from torch import nn

from cockpit import Cockpit
from cockpit.data import load_digits
from cockpit.demo import digits_cnn
from cockpit.quantities import GradHist1d, GradNorm, HessMaxEV, HessTrace, Loss, NormTest
from cockpit.schedules import linear, logarithmic

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1001)
parser.add_argument("--out", type=Path, default="runs/schedules")
args = parser.parse_args()

quantities = [
    Loss(schedule=1),  # A number is an interval.
    GradNorm,  # Without a schedule, it follows track_interval.
    NormTest(schedule=linear(20, offset=10)),
    HessMaxEV(schedule=logarithmic(0, 3, steps=30)),  # Densely at first, and up to step 10³.
    HessTrace(schedule=logarithmic(0, 3, steps=30)),
    GradHist1d(schedule=lambda step: step == args.steps - 1),  # Any function will do.
]

torch.manual_seed(0)
data, model, lossfunc = load_digits(), digits_cnn(), nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
cockpit = Cockpit(
    [model, lossfunc],
    args.out / "schedules",
    track_interval=5,
    quantities=quantities,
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
for quantity in cockpit.quantities:
    steps = cockpit.history.series(quantity.key).steps
    print(f"{quantity.key:>16}: {len(steps):4} values, starting at steps {steps[:6]}")
cockpit.plot(show_plot=False, save_plot=True, show_log_iter=True)
print(f"Wrote schedules.json and schedules__primary.png to {args.out}")
