"""The sinks of one run, as the log's writer sees them."""

import atexit
import os
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cockpit.errors import CockpitWarning, reason_of
from cockpit.log import Log
from cockpit.log.records import Record
from cockpit.randomness import randomness_kept
from cockpit.sinks.choice import as_sink, listed, name_of
from cockpit.sinks.delivery import PATIENCE, InlineQueue, ReportQueue, ThreadQueue
from cockpit.sinks.process import SinkProcess
from cockpit.sinks.reports import Reporter
from cockpit.sinks.sink import Report, Sink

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
        with randomness_kept():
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
            with randomness_kept():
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
        self._send(Reporter.release_vitals)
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
