"""A problem that is ready to train: all that the training loop knows of it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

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
