"""Train a CNN on MNIST with every instrument on, in Cockpit's long form."""

import argparse
import sys
from itertools import islice
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from cockpit import Cockpit
from cockpit.data import DataError, Splits, load_digits, load_idx_folder, load_mnist
from cockpit.demo import evaluate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--idx", type=Path, metavar="DIR", help="a folder of IDX files to train on")
parser.add_argument("--cache", type=Path, default="data", help="where torchvision keeps MNIST")
parser.add_argument("--steps", type=int, help="by default one epoch, and at least 300")
parser.add_argument("--batch-size", type=int, default=128)
parser.add_argument("--track-interval", type=int, default=5)
parser.add_argument("--show", action="store_true", help="follow the run in a window")
parser.add_argument("--out", type=Path, default="runs/mnist")
args = parser.parse_args()


def load_data() -> Splits:
    try:
        return load_idx_folder(args.idx) if args.idx else load_mnist(args.cache)
    except DataError as error:
        if args.idx:  # Whoever names a folder does not want results on other data.
            sys.exit(f"error: {error}")
        print(f"{error}\nUsing the embedded 8 x 8 digits; --idx DIR reads MNIST from a folder.")
        return load_digits()


torch.manual_seed(0)
data = load_data()
height, width = data.train.images.shape[2:]
batch_size = min(args.batch_size, len(data.train))
steps_per_epoch = len(data.train) // batch_size
steps = args.steps or max(steps_per_epoch, 300)

model = nn.Sequential(
    nn.Conv2d(1, 8, 3, padding=1),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Conv2d(8, 16, 3, padding=1),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Linear(16 * (height // 4) * (width // 4), 32),
    nn.ReLU(),
    nn.Linear(32, data.classes),
)
lossfunc = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

cockpit = Cockpit([model, lossfunc], args.out / "mnist", track_interval=args.track_interval)
cockpit.log(0, epoch_count=0, **evaluate(model, data))

batches = (batch for _ in range(steps) for batch in data.train.epoch(batch_size))
for iteration, (images, labels) in enumerate(tqdm(islice(batches, steps), total=steps)):
    optimizer.zero_grad()
    logits = model(images)
    loss = lossfunc(logits, labels)
    losses = cross_entropy(logits.detach(), labels, reduction="none")

    with cockpit(iteration, info={"batch_size": len(labels), "individual_losses": losses}):
        loss.backward(create_graph=cockpit.create_graph)
    cockpit.track(iteration, loss)
    cockpit.log(iteration, learning_rate=scheduler.get_last_lr()[0])

    optimizer.step()
    scheduler.step()

    done = iteration + 1
    if done % 100 == 0 or done == steps:
        cockpit.log(done, epoch_count=round(done / steps_per_epoch, 2), **evaluate(model, data))
        cockpit.write()
    if args.show:
        cockpit.plot()

cockpit.close()
cockpit.plot(show_plot=False, save_plot=True)
print(f"Test accuracy: {cockpit.metrics[steps]['test_accuracy']:.1%}")
print(f"Wrote mnist.json and mnist__primary.png to {args.out}")
if args.show:
    cockpit.plot(block=True)
