"""What can go wrong with a log."""

from cockpit.text import printable


class LogError(ValueError):
    """A log cannot be read or written. The message is one line that names file and cause."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class LogNotFoundError(LogError, FileNotFoundError):
    """There is no log at a path."""


class EmptyLogError(LogError):
    """The file ends before its first record does."""


class LogWarning(UserWarning):
    """A log is cut off, or its records do not reach the disk."""
