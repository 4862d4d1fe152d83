"""Does `cockpit compare` tell a planted change from another seed? `python -m benchmarks.comparison`

The limits in cockpit/comparison were set on the problems in `TUNE`. Those in `REPORT` are others.
"""

import argparse
import logging
import tempfile
from collections.abc import Callable
from itertools import combinations, pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cockpit import Cockpit
from cockpit.comparison import compare
from cockpit.comparison.differences import Contrast
from cockpit.data import load_digits
from cockpit.text import table

STEPS, CHANGE, SEEDS = 300, 150, range(5)
DIGITS = load_digits().train
Batch = tuple[Tensor, Tensor]


class Problem(NamedTuple):
    model: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    batch: Callable[[], Batch]
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy


def mlp(*sizes: int, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    layers = [m for pair in pairwise(sizes) for m in (nn.Linear(*pair), activation())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def cnn() -> nn.Module:
    features = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*features, mlp(72, 10))


def waves() -> Batch:
    x = torch.randn(64, 4)
    return x, x.sin().sum(1, keepdim=True) + 0.3 * torch.randn(64, 1)


def pixels() -> Batch:
    images = DIGITS.sample(32)[0]
    return images, images.flatten(1)


def sums() -> Batch:
    tokens = torch.randint(12, (64, 3))
    return tokens, (tokens[:, 0] + tokens[:, 1] + (tokens[:, 2] > 8) * torch.randint(3, (64,))) % 12


def sgd(rate: float, momentum: float = 0) -> Callable[..., torch.optim.Optimizer]:
    return lambda weights: torch.optim.SGD(weights, rate, momentum)


def adam(rate: float) -> Callable[..., torch.optim.Optimizer]:
    return lambda weights: torch.optim.AdamW(weights, rate)


TUNE = {
    "mlp, SGD": Problem(lambda: mlp(64, 32, 10), sgd(0.1), lambda: DIGITS.sample(32)),
    "deep mlp, Adam": Problem(
        lambda: mlp(64, 32, 32, 32, 10), adam(3e-3), lambda: DIGITS.sample(16)
    ),
    "regression, momentum": Problem(lambda: mlp(4, 32, 1), sgd(0.01, 0.9), waves, F.mse_loss),
}
REPORT = {
    "cnn, momentum": Problem(cnn, sgd(0.03, 0.9), lambda: DIGITS.sample(32)),
    "autoencoder, Adam": Problem(
        lambda: mlp(64, 24, 8, 24, 64, activation=nn.Tanh), adam(3e-3), pixels, F.mse_loss
    ),
    "tokens, Adam": Problem(
        lambda: nn.Sequential(nn.Embedding(12, 8), mlp(24, 64, 12)), adam(0.01), sums
    ),
}
CHANGES = ("rate / 10", "weight decay", f"bad targets at {CHANGE}", f"rate x 30 at {CHANGE}")


def train(problem: Problem, seed: int, change: str, file: Path) -> Path:
    if file.exists():
        return file
    torch.manual_seed(seed)
    model = problem.model()
    optimizer = problem.optimizer(model.parameters())
    (group,) = optimizer.param_groups
    group["lr"] /= 10 if change == "rate / 10" else 1
    if change == "weight decay":  # Each step takes 2% off the weights.
        group["weight_decay"] = 0.02 / group["lr"] * (1 - group.get("momentum", 0))
    cockpit = Cockpit(model, file, optimizer=optimizer, quantities=[])
    for step in range(STEPS):
        x, y = problem.batch()
        if change.startswith("bad targets") and step >= CHANGE:
            y = torch.cat([y[: len(y) // 4].roll(1, 0), y[len(y) // 4 :]])
        group["lr"] *= 30 if change.startswith("rate x") and step == CHANGE else 1
        optimizer.zero_grad()
        loss = problem.loss(model(x), y)
        with cockpit(step):
            loss.backward()
        optimizer.step()
    cockpit.close()
    return file


def contrast(reference: Path, other: Path) -> Contrast:
    return compare([reference, other])[0].differences.contrasts[0]


def row_of(name: str, problem: Problem, folder: Path) -> list[str]:
    sound = [train(problem, seed, "", folder / f"{name} {seed}.json") for seed in SEEDS]
    pairs = [contrast(*pair) for pair in combinations(sound, 2)]
    parted = sum(pair.parting.step is not None for pair in pairs)
    listed = sum(bool(pair.quantities or pair.weights or pair.gradients) for pair in pairs)
    cells = [name, f"{parted} of {len(pairs)}", f"{listed} of {len(pairs)}"]
    for place, change in enumerate(CHANGES):
        changed = train(problem, len(SEEDS), change, folder / f"{name} change {place}.json")
        steps = [s for file in sound if (s := contrast(file, changed).parting.step) is not None]
        cells.append(f"{len(steps)} of {len(sound)}" + (f", at {median(steps):g}" if steps else ""))
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", action="store_true", help="the problems that set the limits")
    parser.add_argument("--logs", type=Path, help="keep the logs here, and use those that are")
    arguments = parser.parse_args()
    logging.getLogger("cockpit.diagnosis").disabled = True
    with tempfile.TemporaryDirectory() as scratch:
        problems = TUNE if arguments.tune else REPORT
        rows = [row_of(*each, arguments.logs or Path(scratch)) for each in problems.items()]
    print(table([["Problem", "Seeds that part", "Seeds with a gap", *CHANGES], *rows]))


if __name__ == "__main__":
    main()
