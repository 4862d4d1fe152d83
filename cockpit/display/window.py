"""The live window as the training process sees it.

A viewer process draws. A thread here prepares screens for it, and only when it has asked for the
next, so requests merge while it is busy and the caller never waits on a pipe. Only prepared data
cross over: the viewer needs neither the log nor the classes of the user's instruments.
"""

import atexit
import contextlib
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import cache

from cockpit import child_process
from cockpit.instruments.charts import Screen

Prepare = Callable[[], list[Screen]]

READY = b"."

# Preparing holds the interpreter lock, so it rests this many times as long as it has worked.
_REST = 50
_FILE_BACKENDS = ("agg", "cairo", "pdf", "pgf", "ps", "svg", "template")


def obstacle() -> str:
    """Why no window can open, as far as that is known without trying. Else an empty string."""
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if sys.platform not in ("darwin", "win32") and not has_display:
        return "there is no display"
    if (backend := _chosen_backend()).lower() in _FILE_BACKENDS:
        return f"matplotlib's back end is {backend}"
    return ""


@cache
def notify(reason: str) -> None:
    """Say once why there is no window."""
    logging.getLogger("cockpit").warning(
        "Cockpit shows no window: %s. Use plot(save_plot=True) to get a picture.", reason
    )


class LiveWindow:
    """Starts the viewer and keeps it fed. Once the viewer has ended, updates are dropped."""

    def __init__(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the feeder)
        self.process = child_process.start(
            "cockpit.display.viewer",
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=_viewer_environment(),
        )
        self.frames_shown = 0
        self._prepare: Prepare = list
        self._wanted, self._hurry = threading.Event(), threading.Event()
        self._is_closing = False
        self._feeder = threading.Thread(target=self._feed, name="cockpit-window", daemon=True)
        self._feeder.start()
        atexit.register(self.close)

    @property
    def is_open(self) -> bool:
        return self.process.poll() is None

    def update(self, prepare: Prepare) -> None:
        """Have the window show what `prepare` returns, as soon as it is ready for that."""
        self._prepare = prepare
        self._wanted.set()

    def wait(self) -> None:
        """Show the last update without the usual rest, and return when the window is closed."""
        self._hurry.set()
        try:
            self.process.wait()
        finally:
            self._hurry.clear()
        self._stop_feeding()

    def close(self) -> None:
        if self.is_open:
            self._is_closing = True
            self.process.kill()
            self.process.wait()
        self._stop_feeding()

    def _stop_feeding(self) -> None:
        atexit.unregister(self.close)
        self._hurry.set()
        self._wanted.set()
        self._feeder.join(timeout=2)

    def _feed(self) -> None:
        assert self.process.stdin is not None and self.process.stdout is not None
        with self._errors, self.process.stdout:
            with contextlib.suppress(OSError), self.process.stdin:
                is_ready = self.process.stdout.read(1) == READY
                while is_ready and self._wanted.wait() and self.is_open:
                    self._wanted.clear()
                    started = time.thread_time()
                    message = self._next_message()
                    rested = time.monotonic() + _REST * (time.thread_time() - started)
                    if message:
                        self.process.stdin.write(message)
                        self.process.stdin.flush()
                        is_ready = self.process.stdout.read(1) == READY
                        self.frames_shown += is_ready
                    if is_ready:
                        self._hurry.wait(rested - time.monotonic())
            if self.process.wait() and not self._is_closing:
                self._errors.seek(0)
                lines = self._errors.read().decode(errors="replace").strip().splitlines()
                notify(lines[-1].rstrip(".") if lines else "its process was ended")

    def _next_message(self) -> bytes:
        try:
            return pickle.dumps(self._prepare())
        except Exception as error:  # A log can be moved or half written; the next update may work.
            _report_missed_update(f"{type(error).__name__}: {error}")
            return b""


@cache
def _report_missed_update(reason: str) -> None:
    logging.getLogger("cockpit").warning("Cockpit could not update its window: %s", reason)


def _chosen_backend() -> str:
    """The back end that the user has set, if any, found without making matplotlib pick one."""
    backend = os.environ.get("MPLBACKEND", "")
    if settings := getattr(sys.modules.get("matplotlib"), "rcParams", None):
        backend = settings._get("backend")
    return backend if isinstance(backend, str) else ""


def _viewer_environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    # The back end of an IDE or a notebook works only inside its own process.
    if (backend := _chosen_backend()) and not backend.startswith(("module://", "inline")):
        environment["MPLBACKEND"] = backend
    return environment | child_process.ONE_THREAD
