"""One batch of samples: what the user says of it, and what was seen of its passes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from cockpit.arguments import one_of, whole_number
from cockpit.capture.calls import Call, Output
from cockpit.capture.objective import Objective, OpaqueCode
from cockpit.capture.reader import LossParts, have_equal_inputs
from cockpit.capture.snapshot import Snapshot

Closure = Callable[[], Tensor]


@dataclass(frozen=True)
class Info:
    batch_size: int | None = None
    individual_losses: Tensor | None = None
    loss: Tensor | float | None = None
    closure: Closure | None = None
    sample_ids: list[Any] | None = None
    optimizer: torch.optim.Optimizer | None = None

    @classmethod
    def parse(cls, info: Mapping[str, Any] | None) -> "Info":
        if info is None:
            return _NOTHING
        if not isinstance(info, Mapping):
            raise TypeError(f"info must be a dict, got {type(info).__name__}")
        known = [field.name for field in fields(cls)]
        for key in info:
            one_of(key, "info key", known)
        given = {key: value for key, value in info.items() if value is not None}
        if "batch_size" in given:
            given["batch_size"] = whole_number(given["batch_size"], "info['batch_size']", 1)
        if "closure" in given and not callable(given["closure"]):
            raise TypeError("info['closure'] must be a function that returns the loss")
        if "individual_losses" in given:
            losses = torch.as_tensor(given["individual_losses"]).detach()
            if losses.ndim == 0:
                raise ValueError(
                    "info['individual_losses'] is a single number; "
                    "compute one loss per sample with reduction='none'"
                )
            given["individual_losses"] = losses
        if "sample_ids" in given:
            ids = given["sample_ids"]
            given["sample_ids"] = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        return cls(**given)


_NOTHING = Info()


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
        if not self.focus:
            return self.objective.rows
        return [r for r in self.objective.rows if isinstance(r, Output) and r.call is self.focus]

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
