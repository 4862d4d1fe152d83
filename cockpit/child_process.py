"""Start one of Cockpit's functions in a new Python process."""

import os
import signal
import subprocess
import sys
from typing import Any, BinaryIO

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
"""For the environment of a helper, which must leave the cores to training."""


def start(module: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    """Call `module.main(*arguments)` there, with this process's `sys.path`. `options` are Popen's.

    Its standard input is a pipe, whose end tells it that this process is gone.
    """
    # multiprocessing would import the user's script again, or fork a process that holds CUDA state.
    program = (
        f"import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main(*{arguments!a})"
    )
    command = [sys.executable, "-c", program, *map(str, sys.path)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, **options)


def connect_to_parent() -> tuple[BinaryIO, BinaryIO]:
    """In a helper: the pipes from and to its parent, which no library can read or print into."""
    # Ctrl-C in the terminal is meant for the training, which then ends its helpers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return pipes
