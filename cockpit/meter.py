"""Time Cockpit's own work, by what it was for."""

import gc
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakSet

from cockpit.errors import OutOfTime

# What any tracked step costs, and what any step with samples costs on top.
STEP, SAMPLES = "step", "samples"
# The first self-check, which later steps need not pay again.
CHECK = "check"
# What tracking less often would not save: recording, the vitals and diagnosis.
FIXED = "fixed"
# Loading Cockpit into a watched script, and finding its models.
START = "start"
# The user's own code, where Cockpit's work surrounds it. It is not booked.
USER = "user"

now: Callable[[], float] = time.perf_counter
# Collections of the youngest objects for each of the next older ones. Python's default is 10.
_YOUNG_COLLECTIONS = 1000


@contextmanager
def young_collections_only() -> Iterator[None]:
    """For work that makes and drops very many objects, as a sandbox does.

    They would count as old, and set off collections of the whole process, which take half a second
    each with large libraries. Threads need no lock, since they would put back the same.
    """
    before = young, older, oldest = gc.get_threshold()
    if older >= _YOUNG_COLLECTIONS:
        yield
        return
    try:
        gc.set_threshold(young, _YOUNG_COLLECTIONS, oldest)
        yield
    finally:
        if gc.get_threshold() == (young, _YOUNG_COLLECTIONS, oldest):
            gc.set_threshold(*before)


class _Ledger:
    """What the meters of one thread have booked, and which was read last."""

    def __init__(self) -> None:
        self.seconds, self.meters, self.last_taker = 0.0, WeakSet["Meter"](), 0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.ledger = _Ledger()


_THREAD = _Thread()


class Meter:
    """Each second goes to the innermost `with meter(account):` that is open.

    Attributes:
        total: The seconds by account, as of the last `take`.
        by_all: Those between the last two, together with what other Cockpits took in that time.
        company: How many Cockpits train in turn with this one, as in a GAN, itself included.
        hooked_calls: Of modules, for a reader to clear. Calling their hooks lies outside the meter.
    """

    def __init__(self) -> None:
        self._spent: dict[Hashable, float] = defaultdict(float)
        self.total: dict[Hashable, float] = defaultdict(float)
        self._open: list[Hashable] = [USER]
        self._next: Hashable = FIXED
        # How many accounts were open below the outermost one of a measurement, or 0.
        self._depth, self._measuring = 0, ExitStack()
        self._since, self.by_all, self.company = 0.0, 0.0, 1
        self._ledger, self.hooked_calls = _THREAD.ledger, 0
        self._ledger.meters.add(self)
        self._takes, self._mark = 0, self._ledger.seconds
        self._takes_before = dict[int, int]()

    def __call__(self, account: Hashable) -> "Meter":
        self._next = account
        return self

    def __enter__(self) -> None:
        if self._open[-1] is USER:
            self._since = now()
        else:
            self._book()
        if not (self._depth or self._next is FIXED or self._next is USER):
            self._depth = len(self._open)
            self._measuring.enter_context(young_collections_only())
        self._open.append(self._next)

    def __exit__(self, _kind: object, error: object, _frames: object) -> None:
        self._book()
        account = self._open.pop()
        if self._depth == len(self._open):
            self._depth = 0
            self._measuring.close()
        if isinstance(error, OutOfTime) and error.account is None:
            error.account = account

    def add(self, account: Hashable, seconds: float) -> None:
        """Book work that was done before it was known whose it is."""
        self._spent[account] += seconds
        self._ledger.seconds += seconds

    @property
    def untaken(self) -> float:
        """The seconds for steps since the last `take`."""
        self._book()
        return sum(self._spent.values()) - self._spent.get(START, 0.0)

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
        ledger = self._ledger
        self.by_all, self._mark = ledger.seconds - self._mark, ledger.seconds
        self._takes += 1
        if ledger.last_taker != id(self):  # Otherwise no other has had a turn.
            ledger.last_taker = id(self)
            before, takes = self._takes_before, {id(m): m._takes for m in ledger.meters}
            in_turn = sum(before.get(key, count) != count for key, count in takes.items())
            self.company, self._takes_before = max(self.company, in_turn), takes
        return spent

    def _book(self) -> None:
        started, self._since = self._since, now()
        if (account := self._open[-1]) is not USER:
            self._spent[account] += self._since - started
            self._ledger.seconds += self._since - started
