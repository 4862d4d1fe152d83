"""One batch of samples, and all that was seen of its forward and backward pass."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from cockpit.capture.closure import Closure
from cockpit.capture.info import Info
from cockpit.capture.module_state import ModuleState
from cockpit.capture.objective import Objective
from cockpit.capture.sample_losses import LossParts


@dataclass(eq=False)
class MicroBatch:
    info: Info
    objective: Objective = field(default_factory=Objective)
    # Why the objective could not be read.
    problem: Exception | None = None
    closure: tuple[Closure, ModuleState] | None = None
    # This batch's part of L, without the loss scale.
    loss: float = 0.0
    loss_parts: list[LossParts] | None = field(default_factory=list)
    # Of the user's gradient, with the loss scale, for each tracked parameter that got one.
    sketches: dict[int, Tensor] = field(default_factory=dict)
    # Equal for batches whose graphs are built alike.
    signature: tuple[Any, ...] = ()
    compiled: bool = False
    # What an engine gathered during the user's backward pass.
    observed: Any = None
    observed_size: int = 0

    @property
    def may_be_resampled(self) -> bool:
        return self.compiled or any(call.draws_differently for call in self.objective.calls)

    @property
    def stated_size(self) -> int | None:
        losses = self.info.individual_losses
        return self.info.batch_size or (None if losses is None else len(losses))

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        calls = self.objective.calls
        return calls[0].input_shapes if calls else []
