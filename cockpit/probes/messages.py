"""A probe's result reaches the user once: through `logging`, with or without a set-up."""

import dis
import logging
import sys
from types import FrameType
from typing import TypeVar

from cockpit.checks.moments import ProbeResult

logger = logging.getLogger("cockpit.probes")


AnyResult = TypeVar("AnyResult", bound=ProbeResult)


class _UnlessHandled(logging.Handler):
    """Like `logging.lastResort`, which passes over anything below a warning."""

    def emit(self, record: logging.LogRecord) -> None:
        current: logging.Logger | None = logger
        while current is not None:
            if any(
                not isinstance(h, (_UnlessHandled, logging.NullHandler)) for h in current.handlers
            ):
                return
            current = current.parent if current.propagate else None
        logging.StreamHandler(sys.stderr).emit(record)


logger.addHandler(_UnlessHandled())
if not (logger.level or logging.getLogger("cockpit").level):
    logger.setLevel(logging.INFO)


def _is_echoed(caller: FrameType) -> bool:
    """Whether the call is a bare expression at a prompt: Python's, IPython's or pdb's."""
    if caller.f_code.co_name != "<module>" and not caller.f_code.co_name.startswith("<cell"):
        return False
    for instruction in dis.get_instructions(caller.f_code):
        if instruction.offset > caller.f_lasti:
            return instruction.opname == "PRINT_EXPR" or instruction.argrepr == "INTRINSIC_PRINT"
    return False


def announced(report: AnyResult, quiet: bool) -> AnyResult:
    """Log the report on behalf of the user's line. Only a public probe may call this."""
    if not quiet:
        level = logging.INFO if report.ok else logging.WARNING
        echoed = _is_echoed(sys._getframe(2))
        logger.log(logging.DEBUG if echoed else level, "%s", repr(report), stacklevel=3)
    return report
