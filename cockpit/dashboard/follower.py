"""Keep a `Log` equal to its file, reading only what was appended."""

import codecs
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from cockpit.log import Log, LogError, LogWarning
from cockpit.log.errors import EmptyLogError, LogNotFoundError
from cockpit.log.paths import stamp
from cockpit.log.reader import read_records
from cockpit.log.records import Record, decode, is_header
from cockpit.log.scanner import Scanner
from cockpit.log.unpacking import size_limit

# The bytes before the next record. While they stay, it is still the same log.
_SEAM = 512
# An empty record stands in for all that was read before.
_OPENING = "[\n{}"


class Follower:
    """Follows a log that grows, is resumed, torn, replaced or deleted.

    Args:
        locate: Gives the file as it is now, or raises `LogError`.

    Attributes:
        log: What was last readable, or None.
        trouble: Why the file cannot be read now, without its folder.
        is_absent: Whether the trouble is merely that there is no record yet, or no file.
        is_torn: Whether the file ends inside a record.
        generation: Counts the times that another file took the place of this one.
        modified: When the file was last written, in seconds since the epoch.
    """

    def __init__(self, locate: Callable[[], Path]) -> None:
        self.log: Log | None = None
        self.trouble = ""
        self.is_absent = self.is_torn = False
        self.generation = 0
        self.modified = 0.0
        self._locate = locate
        self._seen: os.stat_result | None = None
        self._end: int | None = None
        self._seam = b""

    def poll(self) -> bool:
        """Catch up with the file. Returns whether `log` has changed."""
        try:
            path = self._locate()
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                if self._seen is not None and stamp(status) == stamp(self._seen):
                    return False
                before, self._seen, self.modified = self._seen, status, status.st_mtime
                if before is not None and not os.path.samestat(before, status):
                    self._end = None
                    self.generation += 1
                has_grown = before is not None and status.st_size > before.st_size
                if has_grown and (records := self._appended(file, status.st_size)) is not None:
                    return self._add(records)
                return self._read_all(path, file)
        except LogError as error:
            self._fail(str(error).partition(": ")[2], isinstance(error, LogNotFoundError))
        except OSError as error:
            self._fail(f"cannot be read: {error.strerror}", isinstance(error, FileNotFoundError))
        if self._seen is not None:
            self._seen, self._end = None, None
            self.generation += 1
        return False

    def _add(self, records: list[Record]) -> bool:
        assert self.log is not None
        for record in records:
            self.log.add(record)
        return bool(records)

    def _read_all(self, path: Path, file: BinaryIO) -> bool:
        self._end, self.is_torn = None, False
        try:
            log, _, end = read_records(path)
        except (LogError, LogWarning) as error:  # A filter may turn warnings into errors.
            self._fail(str(error).removeprefix(f"{path}: "), isinstance(error, EmptyLogError))
            return False
        # The reader opens the file by its name, which may have come to mean another.
        status = os.fstat(file.fileno())
        if self._locate() != log.path or not os.path.samestat(status, path.stat()):
            self._seen = None
            return False
        self.log, self.trouble, self.is_absent = log, "", False
        if end is not None:
            self._advance(file, end)
            self._add(self._appended(file, status.st_size) or [])
        return True

    def _appended(self, file: BinaryIO, size: int) -> list[Record] | None:
        """The whole records after the last one read. None if only a full reading can tell."""
        if self._end is None or size < self._end or size > size_limit():
            return None
        file.seek(self._end - len(self._seam))
        if file.read(len(self._seam)) != self._seam:
            return None
        try:
            tail = codecs.getincrementaldecoder("utf-8")().decode(file.read(size - self._end))
            scanner = Scanner(_OPENING + tail)
            records = [decode(raw) for raw in scanner][1:]
        except ValueError:
            return None
        if any(map(is_header, records)):
            return None
        self.is_torn = scanner.cut_off
        self._advance(file, self._end + len(tail[: scanner.end - len(_OPENING)].encode()))
        return records

    def _advance(self, file: BinaryIO, end: int) -> None:
        file.seek(max(end - _SEAM, 0))
        self._end, self._seam = end, file.read(min(end, _SEAM))

    def _fail(self, trouble: str, is_absent: bool) -> None:
        self.trouble, self.is_absent = trouble, is_absent
