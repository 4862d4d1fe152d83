"""Write a log, as a JSON array on disk that grows by whole lines and stays valid."""

import _thread
import atexit
import contextlib
import errno
import os
import threading
import warnings
import weakref
from pathlib import Path

from cockpit.log import lock
from cockpit.log.contents import Log
from cockpit.log.errors import EmptyLogError, LogError, LogWarning
from cockpit.log.paths import cannot_write, log_path, packed_path
from cockpit.log.reader import Reading, read_records
from cockpit.log.records import Record, encode, is_header
from cockpit.text import printable

SYNC_SECONDS = 2.0

_CLOSING = b"\n]\n"
# A backlog is written in pieces, so that a failed attempt costs little however long it is.
_LINES_PER_WRITE = 64


class LogWriter:
    """Appends records to `<path>.json`, which is strict JSON after every write.

    A log that is already there moves to a numbered name, unless `resume` continues it. Then its
    header stays, and the caller appends the `resume` record, and a `parameters` record if the
    tensors differ. A full disk gives one `LogWarning` and raises nothing. In a forked child the
    writer does nothing.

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
        weakref.finalize(self, self._file.close).atexit = False
        self._file.extend(lines)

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

    def close(self) -> None:
        """Flush, and free the path. Closing again does nothing."""
        self._file.close()

    def _open(self, header_line: bytes, resume: bool) -> "tuple[ArrayFile, list[bytes]]":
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
            reading = read_records(self.path)
        except EmptyLogError:
            return None
        self.earlier = reading.log
        self.earlier.path = self.path
        return reading


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class ArrayFile:
    """Hands each line to the system at once, so that it outlives the process.

    A timer then syncs the file, away from the training thread, and retries lines that did not fit.
    """

    def __init__(self, path: Path, descriptor: int | None = None, end: int = 0) -> None:
        """Continue at byte `end` of a claimed file, or start a new one without `descriptor`."""
        self.path = path
        self.closed = False
        self.inherited = False
        self._descriptor = descriptor
        self._end = end
        self._backlog: list[bytes] = []
        self._tail_is_torn = descriptor is not None
        self._warned = False
        self._timer: threading.Event | None = None  # set to cancel it
        # A signal handler or a finalizer may call in while its own thread is writing.
        self._mutex = threading.RLock()
        self._writing = False
        if descriptor is None:
            try:
                self._descriptor = lock.claim_empty(path)
            except OSError as error:
                if not is_disk_full(error):
                    raise
        _open_files.add(self)

    def extend(self, lines: list[bytes]) -> None:
        with self._mutex:
            self._backlog += lines
            self._write_backlog()
            self._start_timer()

    def flush(self) -> None:
        with self._mutex:
            self._write_backlog()
            if self._backlog:
                self._start_timer()
            descriptor = self._descriptor
        if descriptor is None:
            return
        try:
            os.fsync(descriptor)  # Outside the mutex: a slow disk must not stall `extend`.
        except OSError as error:
            # Network drives report lost writes only now. Other errors mean "cannot sync".
            if is_disk_full(error) or error.errno == errno.EIO:
                self._warn(f"cannot be synced ({error.strerror}); recent records may be lost")

    def close(self) -> None:
        with self._mutex:
            if self.closed:
                return
            try:
                self.flush()
            finally:
                self.closed = True
                if self._timer is not None:
                    self._timer.set()
                if not self._writing:
                    self._release()

    def disown(self) -> None:
        """In a forked child: let go of the file, but leave the parent its lock."""
        self._mutex = threading.RLock()
        self.closed = self.inherited = True
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _write_backlog(self) -> None:
        if self._writing or self.closed:
            return
        try:
            self._writing = True
            self._write_what_fits()
        finally:
            self._writing = False
            if self.closed:  # By a signal handler, which may also have broken off the write.
                self._write_what_fits()
                self._release()

    def _write_what_fits(self) -> None:
        try:
            if self._descriptor is None:
                self._descriptor = lock.claim_empty(self.path)
            self._mend_tail(self._descriptor)
            while self._backlog:
                self._write_lines(self._descriptor, self._backlog[:_LINES_PER_WRITE])
        except (OSError, LogError) as error:
            if self._descriptor is not None:
                with contextlib.suppress(OSError):
                    self._mend_tail(self._descriptor)
            self._warn(
                f"cannot be written ({getattr(error, 'strerror', None) or error}); earlier "
                "records are safe, and new ones wait in memory until they fit or the run ends"
            )

    def _write_lines(self, descriptor: int, lines: list[bytes]) -> None:
        data = (b",\n" if self._end else b"[\n") + b",\n".join(lines)
        size, count = len(data), len(lines)
        self._tail_is_torn = True
        _write_at(descriptor, self._end, data + _CLOSING)
        # No call comes between these, so Ctrl-C cannot, and no line is written twice.
        self._end += size
        del self._backlog[:count]
        self._tail_is_torn = False

    def _mend_tail(self, descriptor: int) -> None:
        if not self._tail_is_torn:
            return
        # Cut first: a crash in between must not leave text after the closing bracket.
        os.ftruncate(descriptor, self._end)
        if self._end:
            _write_at(descriptor, self._end, _CLOSING)
        self._tail_is_torn = False

    def _start_timer(self) -> None:
        if self._timer is not None or self.closed:
            return
        # `Thread.start` would wait for ever for a thread that has no memory to begin with. And
        # there are no new threads while Python shuts down.
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(self._on_timer, (cancelled := threading.Event(),))
            self._timer = cancelled

    def _on_timer(self, cancelled: threading.Event) -> None:
        if not cancelled.wait(SYNC_SECONDS):
            with self._mutex:
                self._timer = None
            self.flush()

    def _release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            lock.release(descriptor)

    def _warn(self, trouble: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(printable(f"{self.path}: {trouble}"), LogWarning, stacklevel=2)


def _write_at(descriptor: int, position: int, data: bytes) -> None:
    os.lseek(descriptor, position, os.SEEK_SET)
    while data:
        data = data[os.write(descriptor, data) :]


_open_files: weakref.WeakSet[ArrayFile] = weakref.WeakSet()


@atexit.register
def _flush_all() -> None:
    # Not `close`: exit handlers that run later may still have records to add.
    for file in list(_open_files):
        file.flush()


def _disown_all() -> None:
    for file in list(_open_files):
        file.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
