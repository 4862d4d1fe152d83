"""One batch of samples: what the user says of it, and what was seen of its passes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from cockpit.arguments import one_of, whole_number
from cockpit.capture.calls import Call
from cockpit.capture.groups import Group, Grouping, Pairing, RowSource
from cockpit.capture.objective import Objective
from cockpit.capture.reader import LossParts
from cockpit.capture.snapshot import Snapshot
from cockpit.capture.sync_norm import JoinedStatistics
from cockpit.capture.trees import lengths_in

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
    # The same for its loss. An episode's length changes a graph, but not what it is made of.
    kind: tuple[Any, ...] = ()
    # The loss cuts the batch into parts, and joins those row by row.
    pairing: Pairing | None = None
    # A hook of the user's changes its forward pass.
    needs_hooks: bool = False
    compiled: bool = False
    # A recurrent kernel has drawn masks from a state of its own, and a fused attention kernel.
    has_cudnn_dropout: bool = False
    has_fused_dropout: bool = False
    # The custom Functions in its graph.
    functions: set[type] = field(default_factory=set)
    # Indices decide where its samples go, so no other batch's check holds for it.
    routed: bool = False
    loss_shapes: set[tuple[int, ...]] = field(default_factory=set)
    grouping: Grouping = field(default_factory=Grouping)
    # Where its loss sums over groups of calls on different samples, a batch for each group.
    split: list["MicroBatch"] = field(default_factory=list)
    # For one of those, its group.
    focus: Group | None = None
    joined_statistics: JoinedStatistics = field(default_factory=JoinedStatistics)
    # What an engine gathered during the user's backward pass.
    observed: Any = None
    observed_size: int = 0

    @property
    def may_be_resampled(self) -> bool:
        is_lazy = any(call.draws_differently for call in self.objective.calls)
        return self.compiled or self.has_cudnn_dropout or is_lazy

    @property
    def stated_size(self) -> int | None:
        """In rows, also if the user has counted pairs of them."""
        return self.pairing.rows if self.pairing and self.counts_pairs else self._stated

    @property
    def counts_pairs(self) -> bool:
        pairing = self.pairing
        return pairing is not None and self._stated == pairing.rows // pairing.width

    @property
    def _stated(self) -> int | None:
        losses = self.info.individual_losses
        return self.info.batch_size or (None if losses is None else len(losses))

    @property
    def calls(self) -> list[Call]:
        return self.focus.calls if self.focus else self.objective.calls

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        calls = self.calls
        return calls[0].input_shapes if calls else []

    @property
    def listed(self) -> int:
        """The number of tensors in a first argument that is a list of them, as of images."""
        args, kwargs = self.calls[0].arguments if self.calls else ((), {})
        return len(lengths_in(next(iter((*args, *kwargs.values())), None)))

    @property
    def rows(self) -> list[RowSource]:
        return self.focus.rows if self.focus else self.objective.rows

    @property
    def parts(self) -> list["MicroBatch"]:
        return self.split or [self]

    def has_length(self, length: int) -> bool:
        """Whether a tensor in the loss code has it on its first axis."""
        return any(shape[:1] == (length,) for shape in self.loss_shapes)

    def divide(self, groups: list[Group], signature_of: Callable[[Group], tuple[Any, ...]]) -> None:
        """Into a part for each group, unless the user's batch size says that they are one."""
        alone: dict[str, Any] = {"info": Info(), "loss_parts": None, "observed": None, "split": []}
        parts = [replace(self, focus=group, **alone) for group in groups]
        if (stated := self.stated_size) is not None:
            shapes = [(part.input_shapes or [part.rows[0].shape or (1,)])[0] for part in parts]
            fits = all(shape[0] % stated == 0 or stated in shape[:2] for shape in shapes)
            parts = [] if fits and stated != sum(shape[0] for shape in shapes) else parts
        self.split = parts if len(parts) > 1 else []
        for part, group in zip(self.split, groups, strict=False):
            part.signature = signature_of(group)
