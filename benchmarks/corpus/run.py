"""One run of a program, with or without Cockpit."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, repeat
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from benchmarks.corpus.datasets import Rows
from benchmarks.corpus.program import Batch, Collate, Program
from cockpit import Cockpit

_METRICS = {"train": "train_loss", "validation": "valid_loss", "test": "test_loss"}
_EVALUATION_BATCH = 128


def loader_of(
    rows: Rows | Dataset[Rows], size: int, collate: Collate, **options: Any
) -> DataLoader[Any]:
    dataset = rows if isinstance(rows, Dataset) else TensorDataset(*rows)
    return DataLoader(dataset, size, collate_fn=lambda b: collate(*default_collate(b)), **options)


class ProgramRun:
    """The objects that the program's script would hold. Making one trains nothing yet."""

    def __init__(self, program: Program, seed: int = 0, rank: int = 0) -> None:
        torch.manual_seed(seed)
        self.program, self.seed, self.rank = program, seed, rank
        self.data = program.data()
        self._build()

        x, y = (part[rank :: program.replicas] for part in self.data.train)
        self.train_loader = (
            program.loader(self)
            if program.loader
            else loader_of((x, y), program.batch_size, program.collate, shuffle=program.shuffle)
        )
        self.valid_loader = loader_of(
            self.data.held_out, _EVALUATION_BATCH, program.evaluation_collate or program.collate
        )
        self.batches: Iterator[Batch] = chain.from_iterable(repeat(self.train_loader))

        self.cockpit: Cockpit | None = None
        self.step = 0
        self.kept: dict[str, Any] = {}  # the script's other variables, such as an average
        self.seen: list[Batch] = []
        self.losses: list[float] = []  # one for each training batch
        self.rates: list[float] = []  # one for each step
        self.held_out_losses: list[float] = []
        self.error: RuntimeError | None = None

    def _build(self) -> None:
        program = self.program
        self.model = program.model()
        if program.replicas > 1:
            self.model = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = program.optimizer(self.model)
        made = program.schedule(self.optimizer) if program.schedule else []
        self.schedulers = made if isinstance(made, list) else [made]
        scale = program.loss_scale
        self.scaler = torch.amp.GradScaler("cpu", scale) if scale else None
        program.after_optimizer(self.model)
        program.before_training(self.model)

    def watch(self, path: Path, resume: bool = False) -> Cockpit:
        """Train from here on with Cockpit's defaults."""
        self._log, target = path, [self.model, self.program.lossfunc]
        self.cockpit = Cockpit(
            target, path, optimizer=self.optimizer, scaler=self.scaler, resume=resume
        )
        return self.cockpit

    def resume(self, optimizer: bool = True, schedulers: bool = True) -> None:
        """Save, build everything anew as a second process would, and load these parts."""

        def restored() -> list[Any]:
            return [self.model, *[self.optimizer] * optimizer, *self.schedulers * schedulers]

        states = [copy.deepcopy(part.state_dict()) for part in restored()]
        if self.cockpit:
            tracked = self.cockpit.state_dict()
            self.cockpit.close()
        # The data and the dropout go on as if their generator had been saved too.
        with torch.random.fork_rng([]):
            self._build()
        for part, state in zip(restored(), states, strict=True):
            part.load_state_dict(state)
        if self.cockpit:
            self.watch(self._log, resume=True).load_state_dict(tracked)

    @property
    def between_epochs(self) -> bool:
        return self.step > 0 and self.step % len(self.train_loader) == 0

    def train(self) -> "ProgramRun":
        program = self.program
        with warnings.catch_warnings():
            # PyTorch itself warns of a few faults, such as a broadcast in a loss.
            warnings.simplefilter("ignore", UserWarning)
            try:
                while self.step < program.steps:
                    program.step(self)
                    self.rates.append(self.optimizer.param_groups[0]["lr"])
                    self.step += 1
                    if not program.schedule_per_epoch or self.between_epochs:
                        self._advance_the_schedule()
                    if program.phases and self.step % (program.steps // program.evaluations) == 0:
                        self._evaluate()
            except RuntimeError as error:
                if program.fault not in ("inplace_modification", "device_mismatch"):
                    raise
                self.error = error
        return self

    def next_batch(self) -> Batch:
        self.seen.append(next(self.batches))
        return self.seen[-1]

    def loss_on(self, batch: Batch, model: nn.Module | None = None) -> Tensor:
        *inputs, y = batch
        return self.program.lossfunc((self.model if model is None else model)(*inputs), y)

    def recorded(self, loss: Tensor) -> Tensor:
        self.losses.append(loss.item())
        return loss

    def next_loss(self, model: nn.Module | None = None) -> Tensor:
        return self.recorded(self.loss_on(self.next_batch(), model))

    def block(self, last: bool = True) -> AbstractContextManager[None]:
        return self.cockpit(self.step, last=last) if self.cockpit else nullcontext()

    def backward(self, loss: Tensor, last: bool = True) -> None:
        with self.block(last):
            loss.backward()

    def _advance_the_schedule(self) -> None:
        for scheduler in self.schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(self.losses[-1])
            else:
                scheduler.step()

    def _evaluate(self) -> None:
        program = self.program
        lossfunc = program.evaluation_lossfunc or program.lossfunc
        program.before_evaluation(self.model)
        for phase in program.phases:
            loader = self.train_loader if phase == "train" else self.valid_loader
            named = self.cockpit.evaluating(self.step, phase) if self.cockpit else nullcontext()
            with program.around_evaluation(self), named, torch.no_grad():
                loss = fmean(lossfunc(self.model(*x), y).item() for *x, y in loader)
            if phase != "train":
                self.held_out_losses.append(loss)
            if self.cockpit:
                self.cockpit.log(self.step, **{_METRICS[phase]: loss})
        program.before_training(self.model)
