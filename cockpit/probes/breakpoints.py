"""A breakpoint that waits for its condition, and spares a job that has no terminal."""

import os
import pdb
import sys
from typing import Any

import numpy as np
from torch import Tensor

from cockpit.checks.moments import has_values, stored_values
from cockpit.probes.messages import logger

_stopped_at: set[tuple[str, int]] = set()


def _holds(condition: Any) -> bool:
    if callable(condition):
        condition = condition()
    if isinstance(condition, Tensor):
        return has_values(condition) and bool((stored_values(condition) != 0).any())
    return bool(condition.any() if isinstance(condition, np.ndarray) else condition)


def _kernel() -> Any:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None)


def _someone_can_type() -> bool:
    if (kernel := _kernel()) is not None:
        return getattr(kernel, "_allow_stdin", True)
    return sys.stdin is not None and not sys.stdin.closed and sys.stdin.isatty()


def _has_own_debugger() -> bool:
    """A notebook's kernel installs a hook that does nothing until a debugger attaches."""
    if os.environ.get("PYTHONBREAKPOINT", "") not in ("", "pdb.set_trace"):
        return True
    return _kernel() is None and sys.breakpointhook.__class__ is not type(len)


def break_if(condition: Any, message: str = "", *, once: bool = False) -> bool:
    """Open the debugger in the caller's frame if the condition holds.

    Without a terminal or a notebook, this logs the stack and goes on, where `breakpoint()` would
    end the job. `PYTHONBREAKPOINT` and `sys.breakpointhook` choose another debugger, or none.

    Args:
        condition: A truth value, a tensor or an array of which any element counts, or a function
            that returns one of these.
        message: Logged as a warning before the debugger opens.
        once: Stop at this line only the first time.

    Returns:
        Whether the condition held.
    """
    if not _holds(condition):
        return False
    caller = sys._getframe(1)
    place = (caller.f_code.co_filename, caller.f_lineno)
    if once and place in _stopped_at:
        return True
    _stopped_at.add(place)
    headline = f"Breakpoint at {place[0]}:{place[1]}" + (f": {message}" if message else "")
    if _has_own_debugger():
        logger.warning("%s", headline, stacklevel=2)
        sys.breakpointhook()
    elif _someone_can_type():
        logger.warning("%s", headline, stacklevel=2)
        pdb.Pdb().set_trace(caller)
    else:
        logger.warning(
            "%s (no terminal, so the run goes on)", headline, stack_info=True, stacklevel=2
        )
    return True
