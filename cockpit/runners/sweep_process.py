"""A call in a process of its own, whose crash harms neither the sweep nor a cluster's worker.

This module is also that process's program. It imports no torch; only the call does.
"""

import _thread
import faulthandler
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle

from cockpit import child_process
from cockpit.errors import reason_of

_CALL, _VERDICT = "call.pickle", "verdict.txt"


@dataclass(frozen=True)
class PackedCall:
    """A call, the file for all that it prints, and a limit on its threads."""

    number: int
    packed: bytes = field(repr=False)
    output: Path
    threads: int | None = None

    def run(self) -> tuple[int, str | None]:
        """Returns the call's number, and why it failed or None."""
        environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
        if self.threads is not None:
            environment.setdefault("OMP_NUM_THREADS", str(self.threads))
        try:
            self.output.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory() as folder, self.output.open("wb") as printed:
                Path(folder, _CALL).write_bytes(self.packed)
                options = {"stdout": printed, "stderr": printed, "env": environment}
                with child_process.start(__name__, folder, **options) as process:
                    status = process.wait()
                verdict = Path(folder, _VERDICT)
                failure = verdict.read_text("utf-8") if verdict.exists() else _crash(status)
            if not self.output.stat().st_size:
                self.output.unlink()
        except OSError as error:
            failure = reason_of(error)
        return self.number, failure or None


def pack(call: Callable[[], object]) -> bytes:
    """The call by value, so that classes and lambdas from a notebook arrive too."""
    import_paths = [str(Path(path).absolute()) for path in sys.path]
    try:
        return pickle.dumps(import_paths) + cloudpickle.dumps(call)
    except Exception as error:
        raise TypeError(f"a run cannot be sent to another process: {reason_of(error)}") from error


def _crash(status: int) -> str:
    if status >= 0:
        return f"its process ended early, with exit status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"its process died of {name}" + (", perhaps out of memory" if name == "SIGKILL" else "")


def _stop_when_orphaned() -> None:
    """The sweep holds the other end of stdin. Without it, nobody would stop this run."""
    if not os.read(0, 1):
        _thread.interrupt_main()


def main(folder: str) -> None:
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    threading.Thread(target=_stop_when_orphaned, daemon=True).start()
    verdict = ""
    try:
        with Path(folder, _CALL).open("rb") as file:
            sys.path += [path for path in pickle.load(file) if path not in sys.path]
            call = pickle.load(file)
        call()
    except Exception as error:
        traceback.print_exc()
        verdict = reason_of(error)
    Path(folder, _VERDICT).write_text(verdict, "utf-8", "backslashreplace")
