"""One batch of samples, and all that was seen of its forward and backward pass."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from cockpit.capture.calls import Call, Output
from cockpit.capture.info import Closure, Info
from cockpit.capture.objective import Objective, OpaqueCode
from cockpit.capture.reader import have_equal_inputs
from cockpit.capture.sample_losses import LossParts
from cockpit.capture.snapshot import Snapshot


@dataclass(eq=False)
class MicroBatch:
    info: Info
    objective: Objective = field(default_factory=Objective)
    # Why the objective could not be read.
    problem: Exception | None = None
    closure: tuple[Closure, Snapshot] | None = None
    # This batch's part of L, without the loss scale.
    loss: float = 0.0
    loss_parts: list[LossParts] | None = field(default_factory=list)
    # Of the user's gradient, with the loss scale, for each tracked parameter that got one.
    sketches: dict[int, Tensor] = field(default_factory=dict)
    # Equal for batches whose graphs are built alike.
    signature: tuple[Any, ...] = ()
    compiled: bool = False
    # Indices decide where its samples go, so no other batch's check holds for it.
    routed: bool = False
    # The outputs of its calls are combined row by row.
    by_row: bool = False
    loss_shapes: set[tuple[int, ...]] = field(default_factory=set)
    # If it stands for the samples of one call only, that call.
    focus: Call | None = None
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
        calls = [self.focus] if self.focus else self.objective.calls
        return calls[0].input_shapes if calls else []

    @property
    def rows(self) -> list[Output | OpaqueCode]:
        rows = self.objective.rows
        return (
            [r for r in rows if isinstance(r, Output) and r.call is self.focus]
            if self.focus
            else rows
        )

    def parts(self) -> list["MicroBatch"]:
        """Itself or, where one loss sums over several calls on different samples, one for each."""
        calls, objective = self.objective.calls, self.objective
        if len(calls) < 2 or any(link for links in objective.inputs.values() for link in links):
            return [self]
        sizes = [call.input_shapes[0][0] if call.input_shapes else 0 for call in calls]
        if self.stated_size is not None:
            apart = self.stated_size == sum(sizes)
        else:
            apart = len({call.module for call in calls}) == 1 and not self.by_row
            apart = apart and not have_equal_inputs(calls)
        if not apart or objective.has_opaque_below_rows:
            return [self]
        alone = {"info": Info(), "loss_parts": None, "observed": None}
        return [
            replace(self, focus=call, signature=(*self.signature, i), **alone)  # type: ignore[arg-type]
            for i, call in enumerate(calls)
        ]
