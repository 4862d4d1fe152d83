"""What the case studies share: their command line, their data, and a tracked training loop."""

import argparse
import sys
from itertools import count, islice
from pathlib import Path

import torch
from torch import nn

from cockpit import Cockpit, Log
from cockpit.data import DataError, Split, Splits, load_digits, load_idx_folder
from cockpit.demo import evaluate
from cockpit.quantities import Quantity

BATCH_SIZE = 64
EVALUATED = 2000


def start(purpose: str | None, steps: int, out: str) -> tuple[argparse.Namespace, Splits, str]:
    """Read the command line and the data, and say which data it is."""
    parser = argparse.ArgumentParser(description=purpose)
    parser.add_argument(
        "--idx",
        type=Path,
        metavar="DIR",
        help="a folder of IDX files, such as Fashion-MNIST's (default: the embedded digits)",
    )
    parser.add_argument("--steps", type=int, default=steps, help="per run (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=out, help="(default: %(default)s)")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    try:
        data = load_idx_folder(args.idx) if args.idx else load_digits()
    except DataError as error:  # Whoever names a folder does not want results on other data.
        sys.exit(f"error: {error}")
    name = args.idx.resolve().name if args.idx else "the embedded digits"
    print(f"Data: {name}, {len(data.train):,} training images.")
    return args, data, name


def rescaled(data: Splits, white: float) -> Splits:
    """The same images, with pixels from 0 to `white`."""
    low, high = data.train.images.aminmax()
    return Splits(*(Split((s.images - low) * (white / (high - low)), s.labels) for s in data))


def train(
    model: nn.Module,
    data: Splits,
    log: Path,
    quantities: list[Quantity],
    lr: float,
    steps: int,
    evaluations: int = 1,
) -> Log:
    """Run SGD under Cockpit, and log losses and accuracies `evaluations` times after the start."""
    lossfunc, optimizer = nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), lr=lr)
    cockpit = Cockpit([model, lossfunc], log, 2, quantities=quantities, optimizer=optimizer)
    # Part of the training images gives a fair and quick estimate of the training loss.
    part = Split(data.train.images[:EVALUATED], data.train.labels[:EVALUATED])
    evaluated = data._replace(train=part)
    due = {round(steps * n / evaluations) for n in range(evaluations + 1)}
    batch_size = min(BATCH_SIZE, len(data.train))
    batches = (batch for _ in count() for batch in data.train.epoch(batch_size))

    cockpit.log(0, **evaluate(model, evaluated))
    for step, (images, labels) in enumerate(islice(batches, steps)):
        optimizer.zero_grad()
        loss = lossfunc(model(images), labels)
        with cockpit(step):
            loss.backward()
        optimizer.step()
        if step + 1 in due:
            cockpit.log(step + 1, **evaluate(model, evaluated))
    cockpit.close()
    return cockpit.history
