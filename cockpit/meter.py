"""Time Cockpit's own work, by what it was for."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

# What any tracked step costs, and what any step with samples costs on top.
STEP, SAMPLES = "step", "samples"
# What tracking less often would not save: imports, the first self-check, untracked steps.
FIXED = "fixed"


def now() -> float:
    return time.perf_counter()


class Meter:
    """Each second goes to the innermost account that is open."""

    def __init__(self) -> None:
        self._spent: dict[Hashable, float] = defaultdict(float)
        self._open: list[Hashable] = []
        self._since = 0.0

    @contextmanager
    def __call__(self, account: Hashable) -> Iterator[None]:
        self._book()
        self._open.append(account)
        try:
            yield
        finally:
            self._book()
            self._open.pop()

    def take(self) -> dict[Hashable, float]:
        """The seconds per account since the last call."""
        self._book()
        spent, self._spent = self._spent, defaultdict(float)
        return spent

    def _book(self) -> None:
        started, self._since = self._since, now()
        if self._open:
            self._spent[self._open[-1]] += self._since - started
