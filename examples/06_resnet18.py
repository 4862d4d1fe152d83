"""Track torchvision's resnet18 as it is: in-place ReLUs, residuals, BatchNorm in training mode.

BatchNorm lets the samples of a batch interact, so the per-sample quantities are marked `coupled`.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import interpolate
from torchvision.models import resnet18
from tqdm import trange

from cockpit import Cockpit
from cockpit.data import Split, Splits, load_digits
from cockpit.demo import evaluate
from cockpit.quantities import GradHist2d, HessMaxEV, HessTrace, TICTrace, configuration

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=62)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--track-interval", type=int, default=3)
parser.add_argument("--curvature-interval", type=int, default=15)
parser.add_argument("--probes", type=int, default=4, help="of the Hessian's trace")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--out", type=Path, default="runs/resnet18")
args = parser.parse_args()


def in_colour(split: Split) -> Split:
    """32 x 32 pixels in three channels."""
    images = interpolate(split.images.to(args.device), size=32, mode="bilinear")
    return Split(images.expand(-1, 3, -1, -1), split.labels.to(args.device))


torch.manual_seed(0)
data = Splits(*map(in_colour, load_digits()))
model, lossfunc = resnet18(num_classes=data.classes).to(args.device), nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9, weight_decay=5e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

sparse = args.curvature_interval
quantities = [
    *configuration("economy"),
    GradHist2d(sparse),
    HessMaxEV(sparse),
    HessTrace(sparse, probes=args.probes),
    TICTrace(sparse, probes=args.probes),
]
cockpit = Cockpit(
    [model, lossfunc],
    args.out / "resnet18",
    args.track_interval,
    quantities=quantities,
    optimizer=optimizer,
)

for step in trange(args.steps):
    images, labels = data.train.sample(args.batch_size)
    optimizer.zero_grad()
    loss = lossfunc(model(images), labels)
    with cockpit(step):
        loss.backward()
    optimizer.step()
    scheduler.step()
    if (step + 1) % 20 == 0 or step + 1 == args.steps:
        cockpit.log(step + 1, **evaluate(model, data))

cockpit.explain()
cockpit.close()
cockpit.plot(show_plot=False, save_plot=True)
print(f"Wrote resnet18.json and resnet18__primary.png to {args.out}")
