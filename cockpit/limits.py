"""The time and memory within which a piece of Cockpit's own work has to stay.

Long work calls `check` as it goes, and is abandoned there. Outside of `Limits` nothing is limited.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from cockpit import meter
from cockpit.errors import OutOfTime

T = TypeVar("T")
_SECONDS_BETWEEN_WATCHES = 0.002


@dataclass
class Limits:
    """Those of one piece of work.

    Args:
        deadline: On the meter's clock.
        ample: The seconds after which an iteration should settle for a rough result.
        passes: How many backward passes would take about that long.
        room: The bytes that the work may plan with.
        lasting: The bytes that a quantity may keep for later steps.
        watch: Is called every few milliseconds, and may raise.
        report: Is told now and then how many seconds the work will take yet, at the least.
    """

    deadline: float = math.inf
    ample: float = math.inf
    passes: float = math.inf
    room: float = math.inf
    lasting: float = math.inf
    watch: Callable[[], None] | None = None
    report: Callable[[float], None] = lambda _: None
    _next_watch: float = 0.0
    _checked_at: float = math.inf
    _longest_gap: float = 0.0

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)
            self.report(0.0)


_CURRENT = ContextVar("limits", default=Limits())  # noqa: B039  (it is never changed)


def current() -> Limits:
    return _CURRENT.get()


def check(seconds: float = 0.0) -> None:
    """Raise unless there is time for work of so many seconds."""
    limits, now = _CURRENT.get(), meter.now()
    if limits.deadline < math.inf:
        # What cannot be cut short, such as a backward pass, may come again.
        limits._longest_gap = max(limits._longest_gap, now - limits._checked_at)
        limits._checked_at = now
        if now + max(seconds, limits._longest_gap / 2) > limits.deadline:
            raise OutOfTime(seconds)
    if limits.watch is not None and now >= limits._next_watch:
        limits._next_watch = now + _SECONDS_BETWEEN_WATCHES
        limits.watch()


def paced(items: Iterable[T], count: int) -> Iterator[T]:
    """For `count` items that take equally long. It gives up once they are seen not to end in time.

    The first is left out of that forecast, since it also warms the caches.
    """
    started = meter.now()
    for done, item in enumerate(items):
        elapsed = meter.now() - started
        if done > 1 and elapsed > 0.05:
            ahead = elapsed / (done - 1) * (count - done)
        else:
            ahead, started = elapsed, meter.now() if done <= 1 else started
        check(ahead)
        _CURRENT.get().report(ahead)
        yield item


class Pace:
    """For an iteration that gets better with each round."""

    def __init__(self) -> None:
        self._started = self._last = meter.now()

    def after_round(self) -> tuple[bool, bool]:
        """Whether a rough result will do by now, and whether another round would be too late."""
        limits, before, self._last = _CURRENT.get(), self._last, meter.now()
        limits.report(0.0)
        is_late = self._last + 1.5 * (self._last - before) > limits.deadline
        return self._last - self._started >= limits.ample, is_late
