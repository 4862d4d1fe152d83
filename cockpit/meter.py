"""Time Cockpit's own work, by what it was for."""

import time
from collections import defaultdict
from collections.abc import Hashable

from cockpit.errors import OutOfTime

# What any tracked step costs, and what any step with samples costs on top.
STEP, SAMPLES = "step", "samples"
# The first self-check, which later steps need not pay again.
CHECK = "check"
# What tracking less often would not save: recording, the vitals and diagnosis.
FIXED = "fixed"
# The user's own code, where Cockpit's work surrounds it. It is not booked.
USER = "user"


def now() -> float:
    return time.perf_counter()


class Meter:
    """Each second goes to the innermost `with meter(account):` that is open.

    Attributes:
        total: The seconds by account, as of the last `take`.
    """

    def __init__(self) -> None:
        self._spent: dict[Hashable, float] = defaultdict(float)
        self.total: dict[Hashable, float] = defaultdict(float)
        self._open: list[Hashable] = [USER]
        self._next: Hashable = FIXED
        self._since = 0.0

    def __call__(self, account: Hashable) -> "Meter":
        self._next = account
        return self

    def __enter__(self) -> None:
        self._book()
        self._open.append(self._next)

    def __exit__(self, _kind: object, error: object, _frames: object) -> None:
        self._book()
        account = self._open.pop()
        if isinstance(error, OutOfTime) and error.account is None:
            error.account = account

    @property
    def untaken(self) -> float:
        """The seconds since the last `take`."""
        self._book()
        return sum(self._spent.values())

    @property
    def is_running(self) -> bool:
        """Whether what runs now is Cockpit's work, not the user's."""
        return self._open[-1] is not USER

    def take(self) -> dict[Hashable, float]:
        """The seconds per account since the last call."""
        self._book()
        spent, self._spent = self._spent, defaultdict(float)
        for account, seconds in spent.items():
            self.total[account] += seconds
        return spent

    def _book(self) -> None:
        started, self._since = self._since, now()
        if (account := self._open[-1]) is not USER:
            self._spent[account] += self._since - started
