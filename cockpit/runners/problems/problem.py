"""A test problem as data, and as the task that the training loop knows of it."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from cockpit.capture.trees import map_tensors
from cockpit.errors import CockpitWarning
from cockpit.runners.problems.batches import Data

Phase = Literal["train", "train_eval", "valid", "test"]


class Outcome(NamedTuple):
    """Of one forward pass. The losses include the L2 penalty."""

    loss: Tensor
    # 0 where the problem has none.
    accuracy: Tensor | float = 0.0
    sample_losses: Tensor | None = None
    # How much the batch counts in the mean over a pass.
    weight: int = 1


# Runs the network on one batch, as often as it is called.
Forward = Callable[[], Outcome]


class Task(Protocol):
    net: nn.Module
    device: torch.device
    steps_per_epoch: int | None

    def batches(self, phase: Phase) -> Iterator[Forward]:
        """One pass, with the network in that phase's mode."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The batch mean, from logits with the classes last. Cockpit knows its samples' losses."""
    return functional.cross_entropy(logits.flatten(0, -2), targets.flatten())


def top1_accuracy(logits: Tensor, targets: Tensor) -> Tensor:
    return (logits.argmax(-1) == targets).float().mean()


def check_name(name: Any) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.+-]*", name)):
        raise ValueError(
            f"a problem's name is also a folder's, so use letters, digits and _ . + -, not {name!r}"
        )
    return name


@dataclass(frozen=True)
class Problem:
    """What to train. `dataclasses.replace` makes a variant of an existing one.

    Args:
        network: Returns a new module. It is called after seeding, and after `data`.
        data: Takes `data_dir`, and returns `Data`.
        loss: From outputs and targets to the batch's mean loss, or to one loss for each sample.
        accuracy: From outputs and targets to a fraction. By default top-1 accuracy with the
            default loss, and none with any other.
        l2_reg: The default strength of the penalty 0.5 · l2_reg · Σw², over the parameters with
            more than one dimension. With None the problem ignores `l2_reg`.
        recurrent: The network maps (inputs, state) to (outputs, state). The state is None at the
            start of a pass, and is carried, detached, from batch to batch.
        dataset: For `describe_problems`, as are `parameters` and `description`.
    """

    name: str
    network: Callable[..., nn.Module]
    data: Callable[[Path], Data]
    loss: Callable[[Any, Tensor], Tensor] = cross_entropy
    accuracy: Callable[[Any, Tensor], Tensor | float] | None = None
    batch_size: int | None = None
    num_epochs: int | None = None
    l2_reg: float | None = 0.0
    recurrent: bool = False
    dataset: str = ""
    parameters: int | None = None
    description: str = ""

    def __post_init__(self) -> None:
        check_name(self.name)
        if isinstance(self.network, nn.Module) or not callable(self.network):
            raise TypeError(
                f"{self.name}: network= is a function that returns a new module, such as "
                "`lambda: nn.Linear(4, 2)`, so that each run starts from its own seed"
            )
        if not callable(self.data):
            raise TypeError(f"{self.name}: data= is a function from data_dir to Data")

    def build(
        self, batch_size: int, l2_reg: float | None, data_dir: Path, device: torch.device
    ) -> Task:
        if self.l2_reg is None and l2_reg:
            message = f"{self.name} has no L2 penalty, so l2_reg={l2_reg:g} has no effect."
            warnings.warn(message, CockpitWarning, stacklevel=2)
        strength = self.l2_reg if self.l2_reg is None or l2_reg is None else l2_reg
        return _ProblemTask(self, batch_size, strength or 0.0, data_dir, device)

    def code(self) -> Any:
        """What decides a run, apart from its data and its settings."""
        return self.network, self.loss, self.accuracy, self.l2_reg, self.recurrent

    def contents(self, data_dir: Path, batch_size: int) -> Iterator[Any]:
        """Its data, in pieces."""
        return self.load(data_dir).contents()

    def load(self, data_dir: Path) -> Data:
        if not isinstance(data := self.data(data_dir), Data):
            raise TypeError(
                f"{self.name}: data= must return Data(train, valid, test), "
                f"got {type(data).__name__}"
            )
        return data


class _ProblemTask:
    def __init__(
        self, problem: Problem, batch_size: int, l2_reg: float, data_dir: Path, device: torch.device
    ) -> None:
        data = problem.load(data_dir)
        self._sources = {phase: data.source(phase) for phase in get_args(Phase)}
        for phase, source in self._sources.items():
            if not source.steps(batch_size):
                raise ValueError(
                    f"{problem.name}: its {phase} data does not fill one batch of {batch_size}; "
                    "lower batch_size"
                )
        self.device = device
        self.steps_per_epoch: int | None = self._sources["train"].steps(batch_size)
        # Built on the CPU, so that a seed gives the same weights on every device.
        self.net = problem.network(**data.network_arguments).to(device)
        self._problem, self._batch_size, self._l2_reg = problem, batch_size, l2_reg
        self._weights = [p for p in self.net.parameters() if p.requires_grad and p.ndim > 1]
        self._accuracy = problem.accuracy or (problem.loss is cross_entropy and top1_accuracy)

    def batches(self, phase: Phase) -> Iterator[Forward]:
        self.net.train(phase == "train")
        state = None
        for batch in self._sources[phase].batches(self._batch_size):
            inputs, targets = map_tensors(batch, lambda t: t.to(self.device))
            final_states: list[Any] = []
            yield partial(self._forward, inputs, targets, state, final_states)
            if final_states:
                # The first call is the step's own; any other is a replay or a line search.
                state = final_states[0]

    def state_dict(self) -> dict[str, Any]:
        return self.net.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.net.load_state_dict(state)

    def _forward(
        self, inputs: Tensor, targets: Tensor, state: Any, final_states: list[Any]
    ) -> Outcome:
        if self._problem.recurrent:
            outputs, state = self.net(inputs, state)
            final_states.append(map_tensors(state, Tensor.detach))
        else:
            outputs = self.net(inputs)
        losses = self._problem.loss(outputs, targets)
        loss = losses.mean() if losses.ndim else losses
        sample_losses = losses.detach().reshape(len(losses), -1).mean(1) if losses.ndim else None
        if self._l2_reg and self._weights:
            first, *others = (weight.square().sum() for weight in self._weights)
            penalty = 0.5 * self._l2_reg * sum(others, first)
            loss = loss + penalty
            if sample_losses is not None:
                sample_losses = sample_losses + penalty.detach()
        accuracy = self._accuracy(outputs, targets) if self._accuracy else 0.0
        return Outcome(loss, accuracy, sample_losses, len(targets))
