"""The log that a plotter shows: a file that may change, or a `Log` in memory."""

import os
from pathlib import Path

from cockpit.log import Log, log_path, read_log
from cockpit.log.paths import find_log


class LogSource:
    def __init__(self, path_or_log: str | os.PathLike[str] | Log) -> None:
        if not isinstance(path_or_log, str | os.PathLike | Log):
            raise TypeError(
                f"Expected the path of a log or a Log, not {type(path_or_log).__name__}."
            )
        # Absolute, because the window goes on reading after the script changes its folder.
        self._origin = (
            path_or_log
            if isinstance(path_or_log, Log)
            else Path(path_or_log).expanduser().absolute()
        )
        self._last_read: tuple[object, Log] | None = None

    @property
    def path(self) -> Path | None:
        return self._origin.path if isinstance(self._origin, Log) else log_path(self._origin)

    def check(self) -> None:
        """Raise `LogError` for a file that has never been readable."""
        if self._last_read is None:
            self.read()

    def read(self) -> Log:
        """The log as it is now. A file is read again only if it has changed."""
        if isinstance(self._origin, Log):
            return self._origin
        # Taken before reading, so that a write in between leads to another read.
        stamp = _stamp(self._origin)
        if self._last_read is None or self._last_read[0] != stamp:
            self._last_read = stamp, read_log(self._origin)
        return self._last_read[1]


def _stamp(logpath: Path) -> object:
    try:
        status = find_log(logpath).stat()
    except OSError:
        return object()
    return status.st_ino, status.st_size, status.st_mtime_ns
