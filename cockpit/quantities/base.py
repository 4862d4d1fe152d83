"""The three kinds of quantity, by when they can be computed, and what they see of a step."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

from cockpit.arguments import one_of
from cockpit.capture.step import CaptureNeeds
from cockpit.capture.wrappers import parameters_of
from cockpit.engines.answers import Answers, Need
from cockpit.engines.needs import BatchSize, Direction, MeanGradient
from cockpit.engines.notes import METHODS, Note
from cockpit.errors import Skip
from cockpit.schedules import Schedule, linear
from cockpit.vectors import Vector

# A guess comes with its axis, which only the engines know.
_METHODS = tuple(method for method in METHODS if method != "guessed")


def as_need(need: Need | type[Need]) -> Need:
    found = need() if isinstance(need, type) and issubclass(need, Need) else need
    if not isinstance(found, Need):
        raise TypeError(f"needs come from cockpit.quantities, such as SquaredNorms; got {need!r}")
    return found


class Step:
    """One training step, over all its micro-batches. `step[Need]` is the answer to a need.

    Whatever note an answer carries passes on to the quantity that read it.

    Attributes:
        number: The step's number.
        optimizer: The one that Cockpit was given, a list if it was given several, or None.
        ranks: The processes that share the batch. Answers are merged over them already.
    """

    def __init__(
        self, answers: Answers, optimizers: Iterable[Any], per_sample: bool, on_shards: bool = False
    ) -> None:
        self.number, self._optimizers = answers.step.number, list(optimizers)
        several = len(self._optimizers) > 1
        self.optimizer: Any = self._optimizers if several else next(iter(self._optimizers), None)
        self.ranks, self.accumulated_note = answers.ranks, Note()
        self._answers, self._per_sample = answers, per_sample
        self._on_shards, self._gathered = on_shards, dict[int, Any]()

    def __getitem__(self, need: Need | type[Need]) -> Any:
        need, captured = as_need(need), self._answers.step.wanted
        if captured | need.wants != captured:
            raise TypeError(f"{type(need).__name__} is missing from the quantity's `needs`")
        value, note = self._answers[need]
        self.accumulated_note |= note
        return self.shown(value) if isinstance(value, Vector) else value

    def shown(self, vector: Vector) -> Vector:
        """Under FSDP2, whole unless the quantity `works_on_shards`."""
        if not (self._on_shards or id(vector) in self._gathered):
            self._gathered[id(vector)] = vector, vector.gathered()
        return vector if self._on_shards else self._gathered[id(vector)][1]

    @property
    def loss(self) -> float:
        """L, without any loss scale."""
        if not self._answers.step.has_its_loss:
            raise Skip("backward began at activations; pass info={'loss': ...}", expected=True)
        return self._answers.loss

    @property
    def grad(self) -> Vector:
        """g, before any clipping."""
        return self[MeanGradient] if self._per_sample else self.shown(self._answers.gradient)

    @property
    def batch_size(self) -> int:
        """B. It comes with any per-sample need, or with `BatchSize`."""
        return self[BatchSize]

    @property
    def weights(self) -> Vector:
        """θ, as it was at the backward pass."""
        return self.shown(self._answers.step.weights)

    @property
    def names(self) -> list[str]:
        return self._answers.step.names

    @property
    def covers_model(self) -> bool:
        """Whether every trainable parameter, of the model and in the optimizer, is tracked."""
        optimized = {id(p) for p in parameters_of(self._optimizers) if p.requires_grad}
        step = self._answers.step
        return step.covers_model and optimized <= set(map(id, step.parameters))

    def whole_norms(self, norms: list[float]) -> list[float]:
        """For a quantity that `works_on_shards`: the tensors' norms, from those of its shards."""
        return self._answers.step.weights.whole_norms(norms) if self._on_shards else norms

    def generator(self, purpose: str) -> torch.Generator:
        """Random numbers on the CPU that depend on the step and the purpose alone."""
        return self._answers.generator(purpose)

    def optimizer_settings(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Per tracked tensor, its parameter group and its state in the optimizer."""
        return [(group, owner.state.get(p, {})) for p, owner, group in self._holders()]

    def optimizer_by_tensor(self) -> list[torch.optim.Optimizer]:
        """Per tracked tensor, the optimizer that moves it."""
        return [owner for _, owner, _ in self._holders()]

    def _holders(self) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
        if not self._optimizers:
            raise Skip("it needs the learning rate; pass Cockpit(..., optimizer=optimizer)")
        groups = ((owner, group) for owner in self._optimizers for group in owner.param_groups)
        holders = {id(p): (p, owner, group) for owner, group in groups for p in group["params"]}
        for name, parameter in zip(self.names, self._answers.step.parameters, strict=True):
            if id(parameter) not in holders:
                raise Skip(f"{name} is not in the optimizer; leave it out with `parameters=`")
            yield holders[id(parameter)]

    def note(
        self,
        method: str | None = None,
        *,
        stderr: float | None = None,
        interval: tuple[float, float] | None = None,
    ) -> None:
        """Mark the quantity's value as not exact. An end of `interval` may be infinite."""
        methods = frozenset(() if method is None else [one_of(method, "method", _METHODS)])
        if interval is not None:
            low, high = map(float, interval)
            if not low <= high:
                raise ValueError(f"an interval runs from low to high, got {interval}")
            interval = low, high
        self.accumulated_note |= Note(methods, stderr, interval=interval)

    def require_spread(self) -> int:
        """B, if it is enough for a variance."""
        if self.batch_size < 2:
            raise Skip("one sample has no variance; use a larger batch, or accumulate (last=False)")
        return self.batch_size


class Entries(dict[str, Any]):
    """Returned by a quantity that logs several keys."""

    # Keys that are no estimate, although others are.
    exact: frozenset[str] = frozenset()


class Quantity:
    """A formula on one step. Set `key` and `needs`, and write `compute`.

    Args:
        schedule: A function from the step to a bool, or an interval. Without one, the quantity
            follows Cockpit's `track_interval`, or else its budget.
    """

    key: str
    needs: Sequence[Need | type[Need]] = ()
    schedule: Schedule | None = None
    # Computed in this one's place where this one is skipped.
    fallback: "Quantity | None" = None
    # Whether it takes vectors that hold only this rank's shards. Otherwise it gets whole ones.
    works_on_shards = False

    def __init__(self, schedule: Schedule | int | None = None) -> None:
        self.schedule = schedule if schedule is None or callable(schedule) else linear(schedule)

    def compute(self, step: Step) -> Any:
        """A number, or anything else that fits in JSON. Raise `Skip` where there is none."""
        raise NotImplementedError(f"{type(self).__name__} does not define compute()")

    @cached_property
    def wants(self) -> CaptureNeeds:
        wanted = CaptureNeeds() if self.fallback is None else self.fallback.wants
        for need in self.needs:
            wanted |= as_need(need).wants
        return wanted

    def state_dict(self) -> dict[str, Any]:
        """What the quantity carries from step to step: tensors and plain data."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""


class UpdateQuantity(Quantity):
    """A formula on the update u from step s to s+1. It is logged at s, once s+1 begins."""

    def compute_update(self, step: Step, update: Vector) -> Any:
        """`step` is s; its gradient is gone by now, but its weights and samples are not."""
        raise NotImplementedError(f"{type(self).__name__} does not define compute_update()")


class TwoStepQuantity(Quantity):
    """A formula on both ends of an update, each with its own batch. It is logged at the first."""

    def needs_along(self, update: Direction) -> Sequence[Need]:
        """Needs that depend on the update, so that they can share the later step's sweep."""
        return ()

    def measure(self, step: Step, update: Direction) -> Any:
        """Plain data on one end."""
        raise NotImplementedError(f"{type(self).__name__} does not define measure()")

    def combine(self, start: Any, end: Any, update: Vector) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define combine()")


def is_built_in(quantity: Quantity) -> bool:
    return type(quantity).__module__.startswith("cockpit.")
