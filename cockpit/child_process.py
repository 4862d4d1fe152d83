"""Start one of Cockpit's functions in a new Python process."""

import subprocess
import sys
from collections.abc import Callable
from typing import Any


def start(main: Callable[..., None], *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    """Call `main(*arguments)` there, with this process's `sys.path`. `options` are Popen's.

    Its standard input is a pipe, whose end tells it that this process is gone.
    """
    # multiprocessing would import the user's script again, or fork a process that holds CUDA state.
    program = (
        "import sys; sys.path[:] = sys.argv[1:]; "
        f"from {main.__module__} import {main.__name__} as main; main(*{arguments!a})"
    )
    command = [sys.executable, "-c", program, *map(str, sys.path)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, **options)
