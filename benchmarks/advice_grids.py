"""Train a problem over a grid of rates. A folder keeps each result and log, so none runs twice."""

import logging
import math
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.advice_problems import HALVES, OPTIMIZERS, SCHEDULES
from cockpit import Cockpit, Log, read_log

_EVALUATIONS = 10


class Trial(NamedTuple):
    """One run. Its peak rate is 10^(exponent / 2)."""

    half: str
    problem: str
    optimizer: str
    schedule: str
    batch: int
    steps: int
    exponent: int

    def at(self, exponent: int) -> "Trial":
        return self._replace(exponent=exponent)


def train(trial: Trial, logpath: Path | None) -> float:
    """The held-out loss at the end. With a path, Cockpit watches with its default settings."""
    problem = HALVES[trial.half][trial.problem]
    data = problem.data()
    (inputs, targets), (held_inputs, held_targets) = data.train, data.held_out
    torch.manual_seed(0)
    model = problem.model()
    optimizer = OPTIMIZERS[trial.optimizer][0](model.parameters(), lr=10 ** (trial.exponent / 2))
    schedule, steps = SCHEDULES[trial.schedule], max(trial.steps, 1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: schedule(t / steps))
    cockpit = Cockpit(model, logpath, optimizer=optimizer) if logpath else None

    def held_out_loss() -> float:
        with torch.no_grad():
            loss = float(problem.loss(model.eval()(held_inputs), held_targets))
        model.train()
        return loss if math.isfinite(loss) else math.inf

    order = torch.arange(0)
    for step in range(trial.steps):
        order = order if len(order) >= trial.batch else torch.randperm(len(inputs))
        rows, order = order[: trial.batch], order[trial.batch :]
        optimizer.zero_grad()
        loss = problem.loss(model(inputs[rows]), targets[rows])
        with cockpit(step) if cockpit else nullcontext():
            loss.backward()
        optimizer.step()
        scheduler.step()
        if cockpit and (step + 1) % (trial.steps // _EVALUATIONS) == 0:
            cockpit.log(step + 1, valid_loss=held_out_loss())
        if not loss.isfinite():
            break
    if cockpit:
        cockpit.close()
    return held_out_loss()


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        logging.getLogger("cockpit").setLevel(logging.CRITICAL)  # Most of these runs are bad.

    def _file(self, trial: Trial, suffix: str) -> Path:
        return self._folder / ("_".join(map(str, trial)) + suffix)

    def loss(self, trial: Trial) -> float:
        if not (file := self._file(trial, ".loss")).exists():
            file.write_text(repr(train(trial, None)))
        return float(file.read_text())

    def watched_loss(self, trial: Trial) -> float:
        """The same number, since Cockpit does not change the training."""
        if not (done := self._file(trial, ".watched")).exists():
            self._file(trial, ".loss").write_text(repr(train(trial, self._file(trial, ".json"))))
            done.touch()
        return self.loss(trial)

    def log(self, trial: Trial) -> Log:
        self.watched_loss(trial)
        return read_log(self._file(trial, ".json"))


def best_of(start: Trial, loss: Callable[[Trial], float], reach: int) -> Trial:
    """Extend the grid until it has `reach` rates on either side of the best."""
    losses, best = {start: loss(start)}, start
    while True:
        near = (best.at(best.exponent + d) for d in sorted(range(-reach, reach + 1), key=abs))
        if (trial := next((t for t in near if t not in losses), None)) is None:
            return best
        losses[trial] = loss(trial)
        # Where all diverge, the way leads down.
        best = min(losses, key=lambda t: (losses[t], t.exponent))
