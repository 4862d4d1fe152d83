"""The three kinds of quantity, by when they can be computed."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from cockpit.capture.step import CaptureNeeds
from cockpit.engines.answers import Need
from cockpit.engines.needs import Direction
from cockpit.quantities.step import Step, as_need
from cockpit.schedules import Schedule, linear
from cockpit.vectors import Vector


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
    # Whether it is right where vectors hold only this rank's shards, as under FSDP2.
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
