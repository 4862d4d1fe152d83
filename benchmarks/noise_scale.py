"""The noise scale's interval against brute force: `python -m benchmarks.noise_scale`.

Batches are drawn with replacement from a fixed set of rows, so the per-sample gradients of all
those rows, in float64, give the true value.
"""

import argparse
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F
from torch.optim import SGD, Adam, Optimizer

from benchmarks.corpus import datasets, models
from benchmarks.corpus.datasets import Rows
from cockpit import Cockpit, Log
from cockpit.quantities import NoiseScale, Quantity
from cockpit.text import share, table

STEPS = 1000
_ROWS, _CHUNK = 3072, 256
_SPARSE = {round(0.7 * k * k) for k in range(2, 38)}
CHECKPOINTS = _SPARSE | {*range(0, 100, 10), *range(100, STEPS + 1, 50)}
SCHEDULES: dict[str, Callable[[int], bool] | int] = {
    "0.7 k²": _SPARSE.__contains__,
    **{f"every {interval}": interval for interval in (1, 10, 50)},
}


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


class Problem(NamedTuple):
    rows: Callable[[], Rows]
    model: Callable[[], nn.Module]
    optimizer: Callable[[Iterable[Tensor]], Optimizer]
    batch: int
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy


def _regression(heavy_tails: bool = False) -> Rows:
    x, noise = torch.randn(_ROWS, 20), 0.5 * torch.randn(_ROWS, 1)
    if heavy_tails:
        x, noise = x * torch.logspace(0, -1, 20), noise * torch.randn(_ROWS, 1).exp()
    return x, x @ torch.randn(20, 1) + noise


def _fashion() -> Rows:
    return datasets.fashion().train


def _sgd(lr: float, momentum: float = 0.9) -> Callable[[Iterable[Tensor]], Optimizer]:
    return partial(SGD, lr=lr, momentum=momentum)


_linear, _adam = partial(nn.Linear, 20, 1), partial(Adam, lr=2e-3)
_mlp, _cnn = partial(models.mlp, 196, 32, 32, 10), partial(models.cnn, 8, 8, batch_norm=False)
PROBLEMS = {
    "linear, SGD, 32": Problem(_regression, _linear, _sgd(0.02, 0), 32, F.mse_loss),
    "heavy tails, momentum, 64": Problem(
        partial(_regression, heavy_tails=True), _linear, _sgd(0.02), 64, F.mse_loss
    ),
    "Fashion MLP, SGD, 128": Problem(_fashion, _mlp, _sgd(0.2, 0), 128),
    "Fashion MLP, momentum, 8": Problem(_fashion, _mlp, _sgd(0.005), 8),
    "Fashion MLP, Adam, 512": Problem(_fashion, _mlp, _adam, 512),
    "Fashion CNN, momentum, 64": Problem(_fashion, _cnn, _sgd(0.03), 64),
    "Fashion CNN, Adam, 32": Problem(_fashion, _cnn, _adam, 32),
    "digits MLP, Adam, 32": Problem(
        lambda: datasets.digits().train, partial(models.mlp, 64, 64, 10), _adam, 32
    ),
    "transformer, Adam, 16": Problem(
        lambda: datasets.characters().first(512).train, partial(models.GPT, 16), _adam, 16
    ),
}


def _cast(tensor: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    return tensor.detach().to(dtype) if tensor.is_floating_point() else tensor


def true_noise_scale(model: nn.Module, problem: Problem, x: Tensor, y: Tensor) -> float:
    def loss(weights: dict[str, Tensor], row: Tensor, target: Tensor) -> Tensor:
        return problem.loss(functional_call(model, weights, row[None]), target[None])

    weights = {name: _cast(weight) for name, weight in model.named_parameters()}
    sums, squares = [], 0.0
    for rows in zip(_cast(x).split(_CHUNK), _cast(y).split(_CHUNK), strict=True):
        parts = vmap(grad(loss), (None, 0, 0))(weights, *rows).values()
        sums.append(torch.cat([part.sum(0).flatten() for part in parts]))
        squares += sum(float(part.square().sum()) for part in parts)
    signal = float((torch.stack(sums).sum(0) / len(x)).square().sum())
    return squares / len(x) / signal - 1


def train(problem: Problem, quantities: list[Quantity], seed: int) -> tuple[Log, dict[int, float]]:
    """The log, and the truth at each checkpoint."""
    torch.manual_seed(seed)
    x, y = (_cast(part[:_ROWS], torch.get_default_dtype()) for part in problem.rows())
    model, twin, truths = problem.model(), problem.model(), {}
    optimizer = problem.optimizer(model.parameters())
    cockpit = Cockpit(model, None, quantities=quantities, diagnosis=False, strict=True)
    for step in range(STEPS + 1):
        rows = torch.randint(len(x), (problem.batch,))
        optimizer.zero_grad()
        loss = problem.loss(model(x[rows]), y[rows])
        with cockpit(step):
            loss.backward()
        if step in CHECKPOINTS:
            twin.load_state_dict(model.state_dict())
            truths[step] = true_noise_scale(twin, problem, x, y)
        optimizer.step()
    cockpit.close()
    return cockpit.history, truths


def verdicts(problem: Problem, seed: int) -> dict[str, list[tuple[bool, bool]]]:
    """By schedule and checkpoint: is the truth in the interval, and is its lower end near?"""
    quantities: list[Quantity] = []
    for name, schedule in SCHEDULES.items():
        quantities.append(NoiseScale(schedule))
        quantities[-1].key = name
    log, truths = train(problem, quantities, seed)
    found: dict[str, list[tuple[bool, bool]]] = {name: [] for name in SCHEDULES}
    for step, truth in truths.items():
        for name, note in log.notes.get(step, {}).items():
            low, high = note["interval"]
            found[name].append((low <= truth <= high, 4 * low >= min(truth, 2 * problem.batch)))
    return found


def _cell(checked: list[tuple[bool, bool]]) -> str:
    return " / ".join(share(sum(column), len(column)) for column in zip(*checked, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    seeds = parser.parse_args().seeds
    runs = {name: [verdicts(problem, seed) for seed in seeds] for name, problem in PROBLEMS.items()}
    runs["all"] = [run for some in runs.values() for run in some]
    rows = [
        [name, *(_cell([one for run in some for one in run[key]]) for key in SCHEDULES)]
        for name, some in runs.items()
    ]
    print("Holds the truth / lower end within a factor of 4 of min(truth, 2 × batch)")
    print(table([["Problem, batch", *SCHEDULES], *rows]))


if __name__ == "__main__":
    main()
