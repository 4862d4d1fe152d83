"""Which quantities are due: by their own schedule, the interval, or the budget."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Hashable, Iterable
from functools import partial
from typing import NamedTuple

from cockpit import meter
from cockpit.arguments import whole_number
from cockpit.errors import Inapplicable, OutOfTime, Skip, exhaustion
from cockpit.limits import Limits
from cockpit.quantities.base import Quantity
from cockpit.schedules import linear
from cockpit.text import duration, listed
from cockpit.tracking.budget import Budget, checked_share, stall_limit
from cockpit.tracking.log_sink import Results

logger = logging.getLogger("cockpit")
# After this long, Lanczos and the probes settle for a rough result.
_AMPLE_STEPS, _AMPLE_SECONDS = 6, 0.1
_LARGEST_COPY, _LARGEST_COPY_IF_STRICT = 2**29, 2**24
# In seconds: what any experiment costs, and what one may take before a share of the run is added.
_SETTING_UP, _DIAGNOSIS_AT_ONCE, _DIAGNOSIS_SHARE = 0.05, 2.0, 0.02


class Due(NamedTuple):
    """The keys for one step: those that the user asked for, and those that the budget chose, with
    the seconds that the latter may take."""

    asked: tuple[str, ...] = ()
    chosen: tuple[str, ...] = ()
    seconds: float = 0.0


_NOTHING = Due()


class _Retry(NamedTuple):
    """After a skip. The delay doubles, so what always fails soon costs nothing."""

    at: int
    delay: int
    is_owed: bool  # nothing was wrong but the step, so it is made up for


class Scheduler:
    """Keeps the books from step to step.

    Attributes:
        plain: The seconds of a step without Cockpit, or 0 while that is unknown.
        training: Those of all steps so far.
        idle: The keys of quantities that have nothing to measure in this model. None is due.
    """

    def __init__(
        self,
        quantities: list[Quantity],
        interval: int | None,
        budget: float | None,
        clock: meter.Meter,
        weights: int,
    ) -> None:
        self.quantities, self.share = quantities, checked_share(budget)
        self.plain = self.training = 0.0
        default = None if interval is None else linear(whole_number(interval, "track_interval", 1))
        self._schedules = {q.key: s for q in quantities if (s := q.schedule or default)}
        self._distinct = {id(schedule): schedule for schedule in self._schedules.values()}
        self._budgeted = {q.key: q for q in quantities if q.key not in self._schedules}
        self._may_retry = {quantity.key for quantity in quantities if quantity.schedule is None}
        self._budget = Budget(self.share, list(self._budgeted.values()), weights)
        self._meter, self._steps, self._has_warned = clock, 0, False
        self._times: deque[float] = deque(maxlen=9)
        self._ended_at: float | None = None
        self._retries: dict[str, _Retry] = {}
        self.idle, self._ever_measured = set[str](), set[str]()
        self._untried, self._unmeasured = set(self._budgeted), set(self._budgeted)
        # Of the present step.
        self._worked_on: set[str] = set()
        self._late: dict[str, OutOfTime] = {}
        self._choose()

    def is_budgeted(self, key: str) -> bool:
        return key in self._budgeted

    @property
    def is_overdrawn(self) -> bool:
        return self.share is not None and bool(self._budgeted) and self._budget.funds < 0

    @property
    def is_in_debt(self) -> bool:
        return self._budget.is_in_debt

    def affords(self, steps: float) -> bool:
        """Whether diagnosis may spend the time of so many plain steps at once."""
        seconds = steps * self.plain + _SETTING_UP
        if self.share is None:
            return seconds <= _DIAGNOSIS_AT_ONCE + _DIAGNOSIS_SHARE * self.training
        return seconds <= self.share * self.training / 2

    @property
    def may_replay(self) -> bool:
        """Whether a step of any number may, before the budget has timed one."""
        return any(q.wants.replay and q.key in self._schedules for q in self.quantities)

    def largest_copy(self, keys: Iterable[str]) -> float:
        """The bytes that there is time to copy for these quantities, before any is earned."""
        if not all(map(self.is_budgeted, keys)):
            return math.inf
        return _LARGEST_COPY if self.share is None else _LARGEST_COPY_IF_STRICT

    def due(self, step: int) -> Due:
        on_time = [key for key, schedule in self._distinct.items() if schedule(step)]
        if not (on_time or self._retries or self._budget.due):
            return _NOTHING
        owed = self._owed()
        asked = (key for key, s in self._schedules.items() if id(s) in on_time or key in owed)
        awake = tuple(key for key in asked if key not in self.idle)
        return Due(awake, tuple(self._budget.due - self.idle), self._budget.seconds)

    def limits(self, step: int, keys: Iterable[str], seconds: float) -> Limits:
        """For work on these quantities. What the user asked for is done, however long it takes."""
        keys, is_all_chosen = list(keys), self._worked_on <= self._budgeted.keys()
        started = meter.now() - self._meter.untaken * is_all_chosen
        self._worked_on.update(keys)
        if all(map(self.is_budgeted, keys)):
            ample = max(_AMPLE_STEPS * self.plain, _AMPLE_SECONDS)
            passes = ample / self.plain if self.plain else math.inf
            return Limits(started + seconds, ample, passes)
        return Limits(report=partial(self._report, step, keys, started))

    def _report(self, step: int, keys: list[str], started: float, ahead: float) -> None:
        seconds = meter.now() - started + ahead
        if seconds > 1.25 * stall_limit(self.plain) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Cockpit takes %s or more to measure step %d, as `track_interval` or a schedule "
                "asks for %s. explain() shows where the time goes.",
                *(duration(seconds), step, listed(reversed(keys))),
            )

    def note(self, results: Results) -> None:
        """Learn what became of the work."""
        self._unmeasured -= results.measured
        self._ever_measured |= results.measured
        for key in results.measured:
            self._retries.pop(key, None)
        for key, error in results.errors.items():
            if isinstance(cause := exhaustion(error), OutOfTime):
                self._late[key] = cause
            elif isinstance(error, Inapplicable) and key not in self._ever_measured:
                self.idle.add(key)
            elif key in self._may_retry:
                is_owed = isinstance(error, Skip) and error.expected
                delay = 2 * self._retries[key].delay if key in self._retries else 1
                self._retries[key] = _Retry(self._steps + delay, delay, is_owed)
                self._unmeasured.discard(key)

    def look_ahead(self, step: int, operations: int) -> list[Quantity]:
        """Close the books on the step before, and say what this one may bring.

        Args:
            operations: Those of a replay, for the forecast of work that has not run yet.
        """
        self._budget.operations = operations
        spent: dict[Hashable, float] = self._meter.take()
        before, self._ended_at = self._ended_at, meter.now()
        training = 0.0 if before is None else max(self._ended_at - before - self._meter.by_all, 0)
        if before is not None:
            self._times.append(training)
            self.plain, self.training = statistics.median_low(self._times), self.training + training
        for key in self._worked_on & self._owed() if self._worked_on else ():
            self._retries[key] = self._retries[key]._replace(is_owed=False)
        self._steps += 1
        if self._budgeted:
            self._settle(training, spent)
        self._worked_on, self._late = set(), {}
        try:
            due = self.due(step)
        except Exception:
            return self.quantities  # a schedule need not know of a step that may never come
        keys = {*due.asked, *due.chosen}
        return [quantity for quantity in self.quantities if quantity.key in keys] if keys else []

    def postponed(self) -> dict[str, str]:
        """By key, why the budget has not let a quantity be measured yet."""
        reasons = {}
        for key in (key for key in self._budgeted if key in self._unmeasured - self.idle):
            reasons[key] = (
                f"{self._budget.obstacle(key)}; pass `track_interval`, or give it a "
                f"schedule as in {type(self._budgeted[key]).__name__}(100)"
            )
        return reasons

    def _settle(self, training: float, spent: dict[Hashable, float]) -> None:
        chosen, once = self._worked_on & self._budgeted.keys(), spent.pop(meter.CHECK, 0.0)
        self._budget.share_among(self._meter.company)
        calls, self._meter.hooked_calls = self._meter.hooked_calls, 0
        self._budget.earn(training, spent.pop(meter.FIXED, 0.0), self.plain, calls)
        if meter.START in spent:
            self._budget.draw_for_starting(spent.pop(meter.START))
        if chosen and all(error.account != meter.CHECK for error in self._late.values()):
            self._budget.draw(once)
        elif chosen:  # It is still to be done.
            spent[meter.SAMPLES] = spent.get(meter.SAMPLES, 0.0) + once
        if chosen != self._worked_on:  # What the user asked for is not the budget's to pay.
            spent = self._budget.own_part(spent, chosen)
        if spent:
            self._budget.charge(spent, chosen, self._late)
        self._untried -= chosen
        self._choose()

    def _choose(self) -> None:
        if self._budget.needs_a_review or (self._retries and self._owed()):
            resting = {key for key, retry in self._retries.items() if retry.at > self._steps}
            allowed = [key for key in self._budgeted if key not in resting | self.idle]
            self._budget.choose(allowed, self._untried | self._owed())

    def _owed(self) -> set[str]:
        return {key for key, r in self._retries.items() if r.is_owed and r.at <= self._steps}
