"""A sink in a process of its own.

Clients of a server draw from the global `random` when they retry. A thread would take those
numbers from training, and the training thread would have to wait for the server.
"""

import contextlib
import os
import pickle
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cockpit import child_process
from cockpit.errors import Skip, reason_of
from cockpit.sinks.sink import Report, Sink


class SinkProcess(Sink):
    """Passes each call on to a copy of `sink`, and waits for the outcome."""

    runs_in = "thread"

    def __init__(self, sink: Sink) -> None:
        self.per_tensor, self.takes_panel = sink.per_tensor, sink.takes_panel
        self._pickled = pickle.dumps(sink)
        self._process = child_process.start(
            __name__, stdout=subprocess.PIPE, env=os.environ | child_process.ONE_THREAD
        )

    def open(self, logpath: Path | None, resumed: bool) -> None:
        self._call("load", self._pickled)
        self._call("open", logpath, resumed)

    def write(self, report: Report) -> None:
        self.write_all([report])

    def write_all(self, reports: Sequence[Report]) -> None:
        self._call("write_all", reports)

    def flush(self) -> None:
        self._call("flush")

    def close(self) -> None:
        self._call("close")
        self._process.wait()

    def end(self) -> None:
        """Leave nothing behind, whatever state the process is in."""
        self._process.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                pipe.close()  # type: ignore[union-attr]

    def _call(self, method: str, *args: Any) -> None:
        assert self._process.stdin is not None and self._process.stdout is not None
        try:
            pickle.dump((method, args), self._process.stdin)
            self._process.stdin.flush()
            failure = pickle.load(self._process.stdout)
        except (OSError, EOFError):
            failure = "the end of its process"
        if failure:
            raise Skip(failure)


def main() -> None:
    requests, answers = child_process.connect_to_parent()
    sink, method = None, ""
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while method != "close":
            method, args = pickle.load(requests)
            failure = ""
            try:
                if method == "load":
                    sink = pickle.loads(*args)
                else:
                    getattr(sink, method)(*args)
            except Exception as error:
                failure = reason_of(error)
            pickle.dump(failure, answers)
