"""Send a run to TensorBoard, W&B or MLflow as well. Each needs the extra of its name."""

import argparse
from pathlib import Path

import torch
from torch import nn

from cockpit import Cockpit
from cockpit.data import load_digits
from cockpit.demo import digits_cnn, evaluate
from cockpit.sinks import Report


def print_alpha(report: Report) -> None:
    """Any function of a report is a sink."""
    if "cockpit/alpha" in report.scalars and report.step % 50 == 0:
        print(f"step {report.step}: alpha is {report.scalars['cockpit/alpha']:.2f}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--to", nargs="*", choices=["tensorboard", "wandb", "mlflow"])
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--out", type=Path, default="runs/sinks")
parser.set_defaults(to=["tensorboard"])
args = parser.parse_args()

torch.manual_seed(0)
data, model, lossfunc = load_digits(), digits_cnn(), nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
cockpit = Cockpit(
    [model, lossfunc],
    args.out / "digits",
    track_interval=5,
    quantities="economy",
    optimizer=optimizer,
    sinks=[*args.to, print_alpha],
)

for step in range(args.steps):
    images, labels = data.train.sample(64)
    optimizer.zero_grad()
    loss = lossfunc(model(images), labels)
    with cockpit(step):
        loss.backward()
    optimizer.step()
    if (step + 1) % 20 == 0:
        cockpit.log(step + 1, **evaluate(model, data))

cockpit.close()
cockpit.plot(show_plot=False, save_plot=True)
print(f"Wrote digits.json and digits__primary.png to {args.out}")
if "tensorboard" in args.to:
    print(f"To see it in TensorBoard: tensorboard --logdir {args.out}")
