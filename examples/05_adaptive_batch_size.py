"""Steer training by a quantity: grow the batch when the norm test fails (Byrd et al., 2012)."""

import argparse
import math
from pathlib import Path

import torch
from torch import nn

from cockpit import Cockpit
from cockpit.data import load_digits
from cockpit.demo import digits_cnn, evaluate
from cockpit.instruments import SeriesInstrument

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--tolerance", type=float, default=0.9, help="of noise, relative to ‖g‖")
parser.add_argument("--largest", type=int, default=512, help="batch size")
parser.add_argument("--out", type=Path, default="runs/adaptive_batch_size")
args = parser.parse_args()

torch.manual_seed(0)
data, model, lossfunc = load_digits(), digits_cnn(), nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.15)
cockpit = Cockpit(
    [model, lossfunc],
    args.out / "adaptive",
    track_interval=2,
    quantities="economy",
    instruments=[SeriesInstrument("batch_size", "Batch size")],
    optimizer=optimizer,
)

batch_size = 8
for step in range(args.steps):
    if step % 25 == 0:
        cockpit.log(step, **evaluate(model, data))
    cockpit.log(step, batch_size=batch_size)

    images, labels = data.train.sample(batch_size)
    optimizer.zero_grad()
    loss = lossfunc(model(images), labels)
    with cockpit(step):
        loss.backward()
    optimizer.step()

    # The value is there once the block exits, but not on untracked steps or where it was skipped.
    noise = cockpit.output.get(step, {}).get("norm_test")
    if noise is not None and noise > args.tolerance:
        # Noise falls with the root of the batch size. One batch is weak evidence, hence the cap.
        growth = min((noise / args.tolerance) ** 2, 1.25)
        batch_size = min(math.ceil(batch_size * growth), args.largest)

metrics = evaluate(model, data)
cockpit.log(args.steps, **metrics)
cockpit.close()
cockpit.plot(show_plot=False, save_plot=True)
print(f"The batch grew to {batch_size}. Test accuracy: {metrics['test_accuracy']:.1%}")
print(f"Wrote adaptive.json and both screens to {args.out}")
