"""Carry a run's reports to its sinks, so that neither failure nor slowness reaches training."""

import atexit
import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cockpit.errors import CockpitWarning, reason_of
from cockpit.log import Log
from cockpit.log.records import Record
from cockpit.randomness import randomness_kept
from cockpit.sinks.choice import as_sink, listed, name_of
from cockpit.sinks.process import SinkProcess
from cockpit.sinks.reports import Reporter
from cockpit.sinks.sink import Report, Sink

PATIENCE = 60.0
"""The most seconds that closing waits for the sinks."""

MOST_WAITING = 20_000

_LARGEST_BATCH = 500
# A sink in the training thread may take this long for each number. Beyond that it is slow, and
# gets a share of the time, of which it can save up a little.
_USUAL_SECONDS, _SHARE, _MOST_SAVED = 0.001, 0.05, 0.5


@contextmanager
def _drawing_nothing() -> Iterator[None]:
    from cockpit.draws import draws_apart  # A sink's process does without torch.

    with randomness_kept(), draws_apart():
        yield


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
        with _drawing_nothing():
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
        with _drawing_nothing():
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


PANEL_SECONDS = 300.0
"""The least time between two pictures of the panel."""

# Drawing holds up training, which then runs this many times as long before the next picture.
_PANEL_REST = 100
_PANEL_DPI = 100


@dataclass
class _Route:
    sink: Sink
    reporter: Reporter
    queue: ReportQueue | None = None
    trouble: str = ""
    has_warned: bool = False


class Sinks:
    """Checks `sinks=` at once. Nothing is imported, made or contacted before the first report.

    A sink that fails gives one `CockpitWarning`, and no method raises because of it.

    Args:
        choice: One or a list of: "tensorboard", "wandb", "mlflow", a `Sink`, a `SummaryWriter`,
            a run of W&B or MLflow, a logger with `log_metrics`, or a function of a `Report`.
    """

    def __init__(self, choice: Any = ()) -> None:
        self.sinks = [as_sink(item) for item in listed(choice)]
        self._routes: list[_Route] = []
        self._log, self._resumed = Log(), False
        self._process = os.getpid()
        self._next_panel = 0.0
        # The newest step with values that no picture has shown yet.
        self._undrawn: int | None = None

    def __bool__(self) -> bool:
        return bool(self.sinks)

    def open(self, log: Log) -> None:
        """Follow `log`, which is being continued if it holds steps already."""
        self._log = log
        self._resumed = bool(log.steps or log.metrics or any(s for s, _ in log.vitals.values()))
        self._routes = [_Route(sink, Reporter(log, sink.per_tensor)) for sink in self.sinks]
        self._process, self._next_panel = os.getpid(), time.monotonic() + PANEL_SECONDS
        if self._routes:
            atexit.register(self._close)

    def write(self, record: Record) -> None:
        """Pass on a record that the log has merged."""
        if not self._is_open or "step" not in record:
            return
        if any(map(record.get, ("values", "metrics", "vitals", "finding"))):
            count = max(map(len, record.get("vitals", {}).values()), default=1)
            self._undrawn = max(record["step"] + count - 1, self._undrawn or 0)
        elif record.get("resume"):
            self._undrawn = None
        self._send(lambda reporter: reporter.reports(record))
        if time.monotonic() >= self._next_panel:
            self._send_panel()
        self._warn(self._routes)

    def flush(self) -> None:
        """Have the sinks pass on what they hold, without waiting for a slow one."""
        if self._is_open:
            for queue in self._queues():
                queue.flush()
            self._warn(self._routes)

    def close(self) -> None:
        """Send the final panel and wait, for a minute at most. Closing again does nothing."""
        self._close(with_panel=True)

    @property
    def _is_open(self) -> bool:
        return bool(self._routes) and os.getpid() == self._process

    def _queues(self) -> list[ReportQueue]:
        return [route.queue for route in self._routes if route.queue is not None]

    def _send(self, reports_of: Callable[[Reporter], list[Report]]) -> None:
        for route in self._routes:
            try:
                if not route.trouble and (reports := reports_of(route.reporter)):
                    (route.queue or self._start(route)).send(*reports)
            except (Exception, SystemExit) as error:
                route.trouble = f"failed with {reason_of(error)}"  # type: ignore[arg-type]

    def _start(self, route: _Route) -> ReportQueue:
        with _drawing_nothing():
            sink = route.sink.resolved()
            if sink.runs_in == "process":
                sink = SinkProcess(sink)
        kind = InlineQueue if sink.runs_in == "training" else ThreadQueue
        route.queue = kind(sink, self._log.path, self._resumed)
        return route.queue

    def _send_panel(self) -> None:
        takers = [q for q in self._queues() if q.sink.takes_panel and q.is_working]
        if not takers or self._undrawn is None:
            return
        step, self._undrawn, started = self._undrawn, None, time.monotonic()
        try:
            with _drawing_nothing():
                picture = _draw_panel(self._log)
        except Exception as error:
            for queue in takers:
                queue.complain(f"gets no panel: {reason_of(error)}")
        else:
            for queue in takers:
                queue.send(Report(step, panel=picture))
        now = time.monotonic()
        self._next_panel = now + max(PANEL_SECONDS, _PANEL_REST * (now - started))

    def _close(self, with_panel: bool = False) -> None:
        if not self._is_open:
            return
        self._send(Reporter.last_reports)
        if with_panel:
            self._send_panel()
        atexit.unregister(self._close)
        closing, routes, self._routes = self._queues(), self._routes, []
        deadline = time.monotonic() + PATIENCE
        try:
            # Those in the training thread first, while the others work on.
            for queue in sorted(closing, key=lambda q: isinstance(q, ThreadQueue)):
                queue.close(deadline)
        finally:
            for queue in closing:
                if isinstance(queue.sink, SinkProcess):
                    queue.sink.end()
        self._warn(routes)

    def _warn(self, routes: list[_Route]) -> None:
        for route in routes:
            trouble = route.trouble or (route.queue.trouble if route.queue else "")
            if trouble and not route.has_warned:
                route.has_warned = True
                warnings.warn(
                    f"The sink {name_of(route.sink)} {trouble.rstrip('.')}. "
                    "Training goes on, and Cockpit's own log is complete.",
                    CockpitWarning,
                    stacklevel=3,
                )


def _draw_panel(log: Log) -> bytes:
    from cockpit.display.figure import draw_screen
    from cockpit.instruments import Readings, prepare_screen

    return draw_screen(prepare_screen("primary", Readings(log))).encode("png", _PANEL_DPI)
