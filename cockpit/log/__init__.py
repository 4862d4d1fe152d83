"""The log of a run: its records, its writer and its reader. See docs/log-format.md."""

from cockpit.log.contents import Log, Series
from cockpit.log.errors import LogError, LogNotFoundError, LogWarning
from cockpit.log.paths import log_path, log_stem
from cockpit.log.reader import read_log
from cockpit.log.records import header
from cockpit.log.values import plain
from cockpit.log.writer import LogWriter

__all__ = [
    "Log",
    "LogError",
    "LogNotFoundError",
    "LogWarning",
    "LogWriter",
    "Series",
    "header",
    "log_path",
    "log_stem",
    "plain",
    "read_log",
]
