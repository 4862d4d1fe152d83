"""Which quantities are due: by their own schedule, the interval, or the budget."""

from collections.abc import Hashable

from cockpit.arguments import whole_number
from cockpit.quantities.base import Quantity
from cockpit.schedules import linear
from cockpit.tracking.budget import Budget, checked_share


class Timetable:
    def __init__(self, quantities: list[Quantity], interval: int | None, budget: float) -> None:
        self.quantities = quantities
        default = None if interval is None else linear(whole_number(interval, "track_interval", 1))
        self._schedules = [quantity.schedule or default for quantity in quantities]
        unscheduled = [q for q, s in zip(quantities, self._schedules, strict=True) if s is None]
        self._budget = Budget(checked_share(budget), unscheduled)
        self._distinct = {id(s): s for s in self._schedules if s is not None}

    def due(self, step: int) -> list[Quantity]:
        on_time = [key for key, schedule in self._distinct.items() if schedule(step)]
        if not on_time and not self._budget.due:
            return []
        return [
            quantity
            for quantity, schedule in zip(self.quantities, self._schedules, strict=True)
            if (quantity.key in self._budget.due if schedule is None else id(schedule) in on_time)
        ]

    def look_ahead(self, step: int, spent: dict[Hashable, float]) -> bool:
        """Close the books on the step before, and say whether this one may need a replay."""
        self._budget.settle(spent)
        try:
            return any(quantity.wants.replay for quantity in self.due(step))
        except Exception:
            return True  # a schedule need not know of a step that may never come
