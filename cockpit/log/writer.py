"""Write a log: start or continue its file, and append records."""

import os
import weakref
from pathlib import Path

from cockpit.log import lock
from cockpit.log.array_file import ArrayFile
from cockpit.log.contents import Log
from cockpit.log.errors import EmptyLogError, LogError
from cockpit.log.paths import cannot_write, log_path, packed_path
from cockpit.log.reader import Reading, read_records
from cockpit.log.records import Record, encode, is_header


class LogWriter:
    """Appends records to `<path>.json`, which is strict JSON after every write.

    A log that is already there moves to a numbered name, unless `resume` continues it. Then its
    header stays, and the caller appends the `resume` record, and a `parameters` record if the
    tensors differ. A file that is removed or changed meanwhile is written again. That, or a full
    disk, gives a `LogWarning` and raises nothing. In a forked child the writer does nothing.

    Attributes:
        path: The file, as an absolute path.
        earlier: What the log held when it was resumed, or None.

    Raises:
        LogError: The path has a live writer or is not writable, or the log to resume is damaged.
    """

    def __init__(self, path: str | os.PathLike[str], header: Record, resume: bool = False) -> None:
        self.path: Path = log_path(path).absolute()
        self.earlier: Log | None = None
        if self.path.suffix.lower() == ".gz":
            raise LogError(f"{self.path}: logs are written unpacked; leave out the .gz")
        if not is_header(header):
            raise ValueError("a log starts with the record that header() returns")
        try:
            self._file, lines = self._open(encode(header), resume)
        except OSError as error:
            raise LogError(cannot_write(self.path, error)) from error
        # The timer holds only the file, so a forgotten writer is collected and frees its path.
        weakref.finalize(self, self._file.close, asked=False).atexit = False
        self._file.extend(lines)
        self.mark()

    def append(self, record: Record) -> None:
        """Write one record. One that could not be read back raises TypeError or ValueError."""
        if self._file.inherited:
            return
        if self._file.closed:
            raise LogError(f"{self.path}: the writer is closed")
        if is_header(record):
            raise ValueError("a log has one header only")
        self._file.extend([encode(record)])

    def flush(self) -> None:
        """Return once the records are on the disk, as far as they fit."""
        self._file.flush()

    def mark(self) -> None:
        """Remember the log as it is now, for `keep_marked`. Resuming does so too."""
        self._marked = len(self._file.lines)

    def keep_marked(self) -> None:
        """Copy the log as it was marked to a numbered name, before a resume drops much of it."""
        self._file.copy_aside(self._marked)

    def keep_beside(self, name: str) -> None:
        """If the log has to be written again, so is the finished file of this name beside it."""
        self._file.accompany(self.path.with_name(name))

    def close(self) -> None:
        """Flush, and free the path. Closing again does nothing."""
        self._file.close()

    def _open(self, header_line: bytes, resume: bool) -> tuple[ArrayFile, list[bytes]]:
        """The claimed file, and the lines that it still lacks."""
        reading = None
        if resume and self.path.exists():
            descriptor = lock.claim(self.path)
            try:
                reading = self._read_earlier()
            except BaseException:
                lock.release(descriptor)
                raise
            if reading is not None and reading.append_at is not None:
                return ArrayFile(self.path, descriptor, reading.append_at), []
            lock.release(descriptor)
        elif resume and packed_path(self.path).exists():
            reading = self._read_earlier()
        # Another layout is copied into today's, and the original is kept.
        lines = [header_line] if reading is None else list(map(encode, reading.records))
        return ArrayFile(self.path), lines

    def _read_earlier(self) -> Reading | None:
        try:
            reading = read_records(self.path, is_own=True)
        except EmptyLogError:
            return None
        self.earlier = reading.log
        self.earlier.path = self.path
        return reading
