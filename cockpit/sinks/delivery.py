"""Carry reports to one sink, so that neither its failure nor its slowness reaches training."""

import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from cockpit.errors import reason_of
from cockpit.randomness import randomness_kept
from cockpit.sinks.sink import Report, Sink

PATIENCE = 60.0
"""The most seconds that closing waits for the sinks."""

MOST_WAITING = 20_000

_LARGEST_BATCH = 500
# A sink in the training thread may take this long for each number. Beyond that it is slow, and
# gets a share of the time, of which it can save up a little.
_USUAL_SECONDS, _SHARE, _MOST_SAVED = 0.001, 0.05, 0.5


class ReportQueue:
    """Holds the reports that a sink has yet to take.

    Attributes:
        trouble: The first thing that went wrong, for the warning.
    """

    def __init__(self, sink: Sink, logpath: Path | None, resumed: bool) -> None:
        self.sink, self.trouble = sink, ""
        self._opening = logpath, resumed
        self._waiting: deque[Report] = deque(maxlen=MOST_WAITING)
        self._is_open, self.is_working = False, True

    def send(self, *reports: Report) -> None:
        if len(self._waiting) + len(reports) > MOST_WAITING:
            self.complain("cannot keep up, and misses some steps")
        if self.is_working:
            self._waiting.extend(reports)

    def flush(self) -> None:
        raise NotImplementedError

    def close(self, deadline: float) -> None:
        """Deliver the rest until `deadline`, by `time.monotonic`, and close the sink."""
        raise NotImplementedError

    def _open(self) -> bool:
        if not self._is_open and self.is_working:
            self._is_open = self._attempt(lambda: self.sink.open(*self._opening))
            self.is_working = self._is_open
        return self._is_open

    def _deliver(self, most: int) -> None:
        """A batch that fails is lost. The next is tried, since a network may come back."""
        batch = [self._waiting.popleft() for _ in range(min(most, len(self._waiting)))]
        self._attempt(lambda: self.sink.write_all(batch))

    def _finish(self) -> None:
        self._attempt(self.sink.flush)
        self._attempt(self.sink.close)

    def _attempt(self, call: Callable[[], None]) -> bool:
        try:
            call()
        except (Exception, SystemExit) as error:
            self.complain(f"failed with {reason_of(error)}")  # type: ignore[arg-type]
            return False
        return True

    def complain(self, trouble: str) -> None:
        self.trouble = self.trouble or trouble

    def _complain_of_delay(self) -> None:
        self.complain(f"had not taken everything {PATIENCE:g} seconds after the end")


class InlineQueue(ReportQueue):
    """Calls the sink in the training thread, and lets reports wait while it is over its time."""

    def __init__(self, sink: Sink, logpath: Path | None, resumed: bool) -> None:
        super().__init__(sink, logpath, resumed)
        self._saved, self._saved_at = _MOST_SAVED, time.monotonic()

    def send(self, *reports: Report) -> None:
        super().send(*reports)
        self._work(flush=False)

    def flush(self) -> None:
        self._work(flush=True)

    def close(self, deadline: float) -> None:
        with randomness_kept():
            if self._open():
                while self._waiting and time.monotonic() < deadline:
                    self._deliver(1)
                if self._waiting:
                    self._complain_of_delay()
                self._finish()

    def _work(self, flush: bool) -> None:
        now = time.monotonic()
        self._saved = min(self._saved + _SHARE * (now - self._saved_at), _MOST_SAVED)
        self._saved_at = now
        if self._saved <= 0 or not self.is_working:
            return
        with randomness_kept():
            if not self._open():
                return
            while self._waiting and self._saved > 0:
                numbers, started = len(self._waiting[0].scalars), time.monotonic()
                self._deliver(1)
                self._charge(started, numbers)
            if flush and self._saved > 0:
                started = time.monotonic()
                self._attempt(self.sink.flush)
                self._charge(started, 0)

    def _charge(self, started: float, numbers: int) -> None:
        self._saved -= max(time.monotonic() - started - _USUAL_SECONDS * (1 + numbers), 0)


class ThreadQueue(ReportQueue):
    """Calls the sink in a thread of its own. Only `close` waits for it."""

    def __init__(self, sink: Sink, logpath: Path | None, resumed: bool) -> None:
        super().__init__(sink, logpath, resumed)
        self._news = threading.Event()
        self._wants_flush = self._is_closing = False
        self._thread = threading.Thread(target=self._serve, name="cockpit-sink", daemon=True)
        self._thread.start()

    def send(self, *reports: Report) -> None:
        super().send(*reports)
        self._news.set()

    def flush(self) -> None:
        self._wants_flush = True
        self._news.set()

    def close(self, deadline: float) -> None:
        self._is_closing = True
        self._news.set()
        self._thread.join(max(deadline - time.monotonic(), 1))
        if self._thread.is_alive():
            self._complain_of_delay()
            self.is_working = False

    def _serve(self) -> None:
        if not self._open():
            return
        is_last_round = False
        while not is_last_round and self._news.wait():
            self._news.clear()
            is_last_round, wants_flush = self._is_closing, self._wants_flush
            self._wants_flush &= not wants_flush
            while self._waiting and self.is_working:
                self._deliver(_LARGEST_BATCH)
            if wants_flush:
                self._attempt(self.sink.flush)
        self._finish()
