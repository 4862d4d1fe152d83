"""What a training program is made of, and the labels that it can carry."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.corpus.datasets import Data

Batch = tuple[Tensor, ...]  # the model's arguments, and then the target
Collate = Callable[[Tensor, Tensor], Batch]

ONLY_IN_PREFLIGHT = {"cannot_overfit", "device_mismatch"}
ONLY_IN_TRAINING = {
    "overfitting",
    "train_mode_in_eval",
    "zero_grad_missing",
    "gradients_discarded",
    "not_updating",
    "scheduler_misconfigured",
    "no_better_than_baseline",
    "replica_drift",
    "uneven_accumulation",
    "evaluation_mismatch",
    "weights_overwritten",
    "gradient_altered",
    "optimizer_reset",
    "clipping_misplaced",
    "weights_collapse",
    "constant_loss",
    "loss_spikes",
    "attention_growth",
}


def nothing(model: nn.Module) -> None:
    """In place of a call that the program does not make."""


def as_they_are(x: Tensor, y: Tensor) -> Batch:
    return x, y


def ordinary(run: Any) -> None:
    """The usual body of the training loop. steps.py has the others."""
    run.optimizer.zero_grad()
    run.backward(run.next_loss())
    run.optimizer.step()


@dataclass(frozen=True)
class Program:
    data: Callable[[], Data]
    model: Callable[[], nn.Module]
    optimizer: Callable[[nn.Module], Optimizer]
    lossfunc: Callable[[Any, Tensor], Tensor]
    steps: int = 200
    batch_size: int = 64
    shuffle: bool = True
    collate: Collate = as_they_are
    loader: Callable[..., Any] | None = None  # made from the run, in place of a plain DataLoader
    schedule: Callable[[Optimizer], Any] | None = None  # a scheduler, or a list of them
    schedule_per_epoch: bool = False
    step: Callable[..., None] = ordinary
    loss_scale: float | None = None
    replicas: int = 1

    after_optimizer: Callable[[Any], object] = nothing
    before_training: Callable[[Any], object] = nn.Module.train  # and after each evaluation
    before_evaluation: Callable[[Any], object] = nn.Module.eval
    around_evaluation: Callable[[Any], AbstractContextManager[Any]] = nullcontext  # given the run
    evaluation_collate: Collate | None = None  # if not that of training
    evaluation_lossfunc: Callable[[Any, Tensor], Tensor] | None = None
    evaluations: int = 10
    phases: tuple[str, ...] = ("validation",)

    name: str = ""
    fault: str | None = None
    cases: tuple[str, ...] = ()  # of a healthy program: what might be mistaken for a fault
    arises_in_the_loop: bool = False  # so that no preflight could see this form of the fault
    origin: "Program | None" = None  # of a faulty program: the sound one that it departs from

    @property
    def suits_training(self) -> bool:
        return self.fault not in ONLY_IN_PREFLIGHT

    @property
    def suits_preflight(self) -> bool:
        return not (self.fault in ONLY_IN_TRAINING or self.arises_in_the_loop or self.replicas > 1)

    def but(self, **changes: Any) -> "Program":
        return replace(self, **changes)


def faulty(name: str, base: Program, **changes: Any) -> Program:
    """`name` is the fault's code, a dot, and its form."""
    return base.but(name=name, fault=name.partition(".")[0], origin=base, **changes)


def healthy(name: str, base: Program, *cases: str, **changes: Any) -> Program:
    return base.but(name=f"healthy.{name}", cases=cases, **changes)


def _optimizer(kind: Callable[..., Optimizer]) -> Callable[..., Callable[[nn.Module], Optimizer]]:
    def recipe(lr: float, **options: Any) -> Callable[[nn.Module], Optimizer]:
        return lambda model: kind([p for p in model.parameters() if p.requires_grad], lr, **options)

    return recipe


sgd, adam, adamw, rmsprop = map(
    _optimizer, (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)
)
