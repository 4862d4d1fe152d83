"""Share the numbered rows of a W&B run with the user, whose run it is.

W&B drops what is logged with a `step=` below its present row, and nothing public tells how the user
counts. So their calls are watched, and Cockpit takes only rows that those calls use or pass over.
"""

import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

Row = dict[str, Any]

# After so many calls without `step=`, and none with it, the user leaves the counting to W&B.
_CALLS_TO_TELL = 3


class Rows:
    """Logs each row at once, for a run whose row numbers mean nothing to anyone.

    Attributes:
        queues: The rows that wait, by the axis that they are plotted against. Two can share a row.
    """

    def __init__(self, run: Any) -> None:
        self.queues: dict[str, deque[Row]] = {}
        self._run = run

    def add(self, axis: str, row: Row) -> None:
        self.queues.setdefault(axis, deque()).append(row)
        self._push()

    def drop(self, axis: str, first: int) -> None:
        """Those that wait, from that step on."""
        while (queue := self.queues.get(axis)) and queue[-1][axis] >= first:
            queue.pop()

    def close(self) -> None:
        """A Cockpit has no more to add."""

    def _waits(self) -> bool:
        return any(self.queues.values())

    def _log_next(self, **options: Any) -> None:
        row: Row = {}
        for queue in filter(None, self.queues.values()):
            row |= queue.popleft()
        self._log_own(row, **options)

    def _log_own(self, row: Row, **options: Any) -> None:
        self._run.log(row, **options)

    def _push(self) -> None:
        while self._waits():
            self._log_next(commit=True)


class SharedRows(Rows):
    """Lets rows wait for the user's calls of `log`, and the last ones for `finish`."""

    def __init__(self, run: Any) -> None:
        super().__init__(run)
        self._log, self._finish = run._log, run._finish
        self._mutex, self._process = threading.RLock(), os.getpid()
        self._is_ours = self._is_closed = self._is_ending = False
        self._gives_steps = self._has_pushed = False
        self._calls = 0
        self._joined = -1  # The last row that holds one of ours.
        self._failure: Exception | None = None
        run._log, run._finish = self._users_log, self._users_finish
        atexit.register(self._end)

    def add(self, axis: str, row: Row) -> None:
        with self._mutex:
            self._is_closed = False
            self.queues.setdefault(axis, deque()).append(row)
            if self._is_ending:
                self._push()
            failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def close(self) -> None:
        with self._mutex:
            self._is_closed = True
            if not self._gives_steps:
                self._push()

    def _users_log(
        self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None
    ) -> None:
        if os.getpid() != self._process:
            return self._log(data, step, commit)
        with self._mutex:
            if self._is_ours:
                return self._log(data, step, commit)
            if step is not None and self._has_pushed and step < self._run.step:
                # A first `step=` after all. W&B would drop it for Cockpit's sake.
                data, step, commit = {"step": step, **data}, None, True
                self._gives_steps = True
            else:
                self._gives_steps |= step is not None
                self._attempt(self._join, step)
            self._log(data, step, commit)
            if step is None and commit is not False:
                self._calls += 1
                if self._calls >= _CALLS_TO_TELL and not self._gives_steps:
                    self._attempt(self._push)
        return None

    def _users_finish(self, *arguments: Any, **options: Any) -> Any:
        atexit.unregister(self._end)
        self._end()
        return self._finish(*arguments, **options)

    def _end(self) -> None:
        if os.getpid() == self._process:
            with self._mutex, suppress(Exception):  # The user's run has to finish.
                self._is_ending = True
                self._push()

    def _attempt(self, work: Callable[..., None], *arguments: Any) -> None:
        """Inside the user's call, so a failure is told at Cockpit's next."""
        try:
            work(*arguments)
        except Exception as error:
            self._failure = error

    def _join(self, step: int | None) -> None:
        """Fill the row that the user is about to write to, and those that they skip."""
        if step is None and self._is_closed:
            self._push()
        if self._waits():
            now = self._run.step
            for number in range(max(now, self._joined + 1), (now if step is None else step) + 1):
                if not self._waits():
                    break
                self._joined = number
                self._log_next(step=number, commit=False)

    def _push(self) -> None:
        if self._waits():
            # On a finished run this raises, whereas asking for its row would wait half a minute.
            self._log_own({}, commit=False)
            if self._joined == self._run.step:
                self._log_own({}, commit=True)
            self._has_pushed = True
            super()._push()

    def _log_own(self, row: Row, **options: Any) -> None:
        self._is_ours = True
        try:
            super()._log_own(row, **options)
        finally:
            self._is_ours = False


def rows_of(run: Any) -> Rows:
    """Those of the user's run. All Cockpits that log to it share them."""
    syncs_tensorboard = getattr(sys.modules.get("wandb"), "patched", {}).get("tensorboard")
    if not hasattr(run, "_log") or run.settings.mode in ("shared", "disabled") or syncs_tensorboard:
        return Rows(run)  # There W&B pays no heed to `step=`.
    watcher = getattr(run._log, "__self__", None)
    return watcher if isinstance(watcher, SharedRows) else SharedRows(run)
