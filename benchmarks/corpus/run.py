"""One run of a program, with or without Cockpit."""

import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain, repeat
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.corpus.datasets import Rows
from benchmarks.corpus.program import Program
from cockpit import Cockpit

_METRICS = {"train": "train_loss", "validation": "valid_loss", "test": "test_loss"}
_EVALUATION_BATCH = 128


class ProgramRun:
    """The objects that the program's script would hold. Making one trains nothing yet."""

    def __init__(self, program: Program, seed: int = 0, rank: int = 0) -> None:
        torch.manual_seed(seed)
        self.program, self.seed, self.rank = program, seed, rank
        self.data, self.model = program.data(), program.model()
        if program.replicas > 1:
            self.model = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = program.optimizer(self.model)
        self.scheduler = program.schedule(self.optimizer) if program.schedule else None
        scale = program.loss_scale
        self.scaler = torch.amp.GradScaler("cpu", scale) if scale else None
        program.after_optimizer(self.model)
        program.before_training(self.model)

        shard = TensorDataset(*(part[rank :: program.replicas] for part in self.data.train))
        self.train_loader = DataLoader(shard, program.batch_size, shuffle=program.shuffle)
        self.valid_loader = DataLoader(TensorDataset(*self.data.held_out), _EVALUATION_BATCH)
        self._batches: Iterator[Rows] = chain.from_iterable(repeat(self.train_loader))

        self.cockpit: Cockpit | None = None
        self.step = 0
        self.losses: list[float] = []  # one for each training batch
        self.held_out_losses: list[float] = []
        self.error: RuntimeError | None = None

    def train(self) -> "ProgramRun":
        program = self.program
        with warnings.catch_warnings():
            # PyTorch itself warns of a few faults, such as a broadcast in a loss.
            warnings.simplefilter("ignore", UserWarning)
            try:
                while self.step < program.steps:
                    program.step(self)
                    if isinstance(self.scheduler, ReduceLROnPlateau):
                        self.scheduler.step(self.losses[-1])
                    elif self.scheduler:
                        self.scheduler.step()
                    self.step += 1
                    if program.phases and self.step % (program.steps // program.evaluations) == 0:
                        self._evaluate()
            except RuntimeError as error:
                if program.fault not in ("inplace_modification", "device_mismatch"):
                    raise
                self.error = error
        return self

    def next_loss(self, model: nn.Module | None = None) -> Tensor:
        x, y = next(self._batches)
        loss = self.program.lossfunc((self.model if model is None else model)(x), y)
        self.losses.append(loss.item())
        return loss

    def backward(self, loss: Tensor, last: bool = True) -> None:
        with self.cockpit(self.step, last=last) if self.cockpit else nullcontext():
            loss.backward()

    def _evaluate(self) -> None:
        self.program.before_evaluation(self.model)
        for phase in self.program.phases:
            loader = self.train_loader if phase == "train" else self.valid_loader
            named = self.cockpit.evaluating(self.step, phase) if self.cockpit else nullcontext()
            with named, torch.no_grad():
                loss = fmean(self.program.lossfunc(self.model(x), y).item() for x, y in loader)
            if phase != "train":
                self.held_out_losses.append(loss)
            if self.cockpit:
                self.cockpit.log(self.step, **{_METRICS[phase]: loss})
        self.program.before_training(self.model)
