"""A JSON array on disk that grows by whole lines, stays valid, and stays at its path."""

import _thread
import atexit
import contextlib
import errno
import os
import shutil
import stat
import tempfile
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from cockpit.log import lock
from cockpit.log.errors import LogError, LogWarning
from cockpit.log.paths import log_stem, numbered_path
from cockpit.text import counted, printable

SYNC_SECONDS = 2.0

_OPENING, _SEPARATOR, _CLOSING = b"[\n", b",\n", b"\n]\n"
# A backlog is written in pieces, so that a failed attempt costs little however long it is.
_LINES_PER_WRITE = 64


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class ArrayFile:
    """Hands each line to the system at once, so that it outlives the process.

    A timer then syncs the file, away from the training thread, and retries lines that did not fit.
    All lines stay in memory too, since nothing else is left of a file that someone truncates.

    Attributes:
        lines: All so far. What a continued file held counts as one.
    """

    def __init__(self, path: Path, descriptor: int | None = None, end: int = 0) -> None:
        """Continue at byte `end` of a claimed file, or start a new one without `descriptor`."""
        self.path = path
        self.closed = False
        self.inherited = False
        self.lines: list[bytes] = []
        self._descriptor = descriptor
        self._end = end
        self._tail_is_torn = descriptor is not None
        self._companions: dict[Path, BinaryIO] = {}
        self._warned: set[str] = set()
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
        else:
            with _reading(descriptor) as file:
                file.seek(len(_OPENING))
                self.lines.append(file.read(end - len(_OPENING)))
        self._written, self._rescued = len(self.lines), 0
        self._claimed = None if self._descriptor is None else os.fstat(self._descriptor)
        _open_files.add(self)

    def extend(self, lines: list[bytes]) -> None:
        with self._mutex:
            self.lines += lines
            self._write_backlog()
            self._start_timer()

    def accompany(self, path: Path) -> None:
        """Hold on to a finished file beside this one, to bring it back with it."""
        with self._mutex, contextlib.suppress(OSError):
            if path not in self._companions:
                self._companions[path] = path.open("rb")

    def copy_aside(self, count: int) -> None:
        """Write the first `count` lines to a numbered name."""
        if self.closed:
            return
        self.extend([])  # The folder may have to come back first.
        path = numbered_path(self.path)
        try:
            _write_whole(path.open("xb"), path, self.lines[:count])
        except OSError as error:
            trouble = f"cannot be copied to {path.name} ({error.strerror})"
            self._warn("copy", f"{trouble}; the records that resuming discards stay in its text")

    def flush(self, asked: bool = True) -> None:
        """Unless `asked`, a removed file comes back only if lines wait for it."""
        with self._mutex:
            if asked or self._written < len(self.lines):
                self._write_backlog()
            if self._written < len(self.lines):
                self._start_timer()
            descriptor = self._descriptor
        if descriptor is None:
            return
        try:
            os.fsync(descriptor)  # Outside the mutex: a slow disk must not stall `extend`.
        except OSError as error:
            # Network drives report lost writes only now. Other errors mean "cannot sync".
            if is_disk_full(error) or error.errno == errno.EIO:
                self._warn(
                    "sync", f"cannot be synced ({error.strerror}); recent records may be lost"
                )

    def close(self, asked: bool = True) -> None:
        with self._mutex:
            if self.closed:
                return
            try:
                if asked:
                    self._write_backlog(verify=True)
                self.flush(asked=False)
            finally:
                self.closed = True
                if self._timer is not None:
                    self._timer.set()
                if not self._writing:
                    self._finish()

    def rescue(self) -> None:
        """If lines still wait, write the whole log among the temporary files, and say so."""
        with self._mutex:
            if self.inherited or len(self.lines) in (self._written, self._rescued):
                return
            self._rescued = len(self.lines)
            try:
                descriptor, name = tempfile.mkstemp(".json", f"{log_stem(self.path)}-")
                _write_whole(os.fdopen(descriptor, "wb"), Path(name), self.lines)
                outcome = f"the whole log is in {name}"
            except OSError:
                outcome = "they are lost, since no temporary file could take them either"
            missing = counted(len(self.lines) - self._written, "record")
            self._warn(f"rescue {self._rescued}", f"lacks its last {missing}; {outcome}")

    def disown(self) -> None:
        """In a forked child: let go of the file, but leave the parent its lock."""
        self._mutex = threading.RLock()
        self.closed = self.inherited = True
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _write_backlog(self, verify: bool = False) -> None:
        if self._writing or self.closed:
            return
        try:
            self._writing = True
            self._write_what_fits(verify)
        finally:
            self._writing = False
            if self.closed:  # By a signal handler, which may also have broken off the write.
                try:
                    self._write_what_fits(verify=True)
                finally:
                    self._finish()

    def _write_what_fits(self, verify: bool) -> None:
        news = ""
        try:
            if self._descriptor is not None and self._is_disturbed(self._descriptor, verify):
                self._release()
            if self._descriptor is None:
                news = self._start_anew()
            assert self._descriptor is not None
            self._mend_tail(self._descriptor)
            while lines := self.lines[self._written : self._written + _LINES_PER_WRITE]:
                self._write_lines(self._descriptor, lines)
        except (OSError, LogError) as error:
            if self._descriptor is not None:
                with contextlib.suppress(OSError):
                    self._mend_tail(self._descriptor)
            self._warn(
                "write",
                f"cannot be written ({getattr(error, 'strerror', None) or error}); earlier "
                "records are safe, and new ones wait in memory until they fit or the run ends",
            )
        if news:
            self._warn(news, news)

    def _is_disturbed(self, descriptor: int, verify: bool) -> bool:
        """Whether the path holds anything but what was written. `verify` reads it all."""
        try:
            status = self.path.stat()
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
        if self._claimed is None or not os.path.samestat(status, self._claimed):
            return True
        if not stat.S_ISREG(status.st_mode):
            return False
        if self._tail_is_torn:
            return status.st_size < self._end
        size = self._end and self._end + len(_CLOSING)
        return status.st_size != size or (verify and not self._holds_nothing_else(descriptor))

    def _holds_nothing_else(self, descriptor: int) -> bool:
        """Whether a file is this one as it once was, or the start of that."""
        with _reading(descriptor) as file:
            file.seek(0)
            for piece in _pieces(self.lines):
                if (found := file.read(len(piece))) != piece:
                    rest = found + file.read(len(_CLOSING) + 1)
                    return piece.startswith(rest.removesuffix(_CLOSING))
            return not file.read(1)

    def _start_anew(self) -> str:
        """Claim an empty file, and return what the user should hear of that."""
        self._end, self._written, self._tail_is_torn = 0, 0, False
        news = "was removed or changed during the run, and is written again"
        aside = numbered_path(self.path)
        try:
            self._descriptor = lock.claim_empty(self.path, self._holds_nothing_else)
            news += f"; what was there is now {aside.name}" if os.path.lexists(aside) else ""
        except LogError:
            news = f"goes on with the log of {self.path.name}, whose path another Cockpit has taken"
            self._descriptor, self.path = lock.claim_empty(aside), aside
        claimed_before, self._claimed = self._claimed, os.fstat(self._descriptor)
        for path, held in self._companions.items():
            with contextlib.suppress(OSError), path.open("xb") as file:
                held.seek(0)
                shutil.copyfileobj(held, file)
        return news if claimed_before or self.path == aside else ""

    def _write_lines(self, descriptor: int, lines: list[bytes]) -> None:
        data = (_SEPARATOR if self._end else _OPENING) + _SEPARATOR.join(lines)
        size, count = len(data), len(lines)
        self._tail_is_torn = True
        _write_at(descriptor, self._end, data + _CLOSING)
        # No call comes between these, so Ctrl-C cannot, and no line is written twice.
        self._end += size
        self._written += count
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
            self.flush(asked=False)

    def _finish(self) -> None:
        self._release()
        for held in self._companions.values():
            held.close()
        try:
            self.rescue()
        finally:
            self.lines, self._written = [], 0

    def _release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            lock.release(descriptor)

    def _warn(self, topic: str, trouble: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(printable(f"{self.path}: {trouble}"), LogWarning, stacklevel=2)


def _reading(descriptor: int) -> BinaryIO:
    return os.fdopen(descriptor, "rb", closefd=False)


def _pieces(lines: Sequence[bytes]) -> Iterator[bytes]:
    for index, line in enumerate(lines):
        yield (_SEPARATOR if index else _OPENING) + line
    yield _CLOSING


def _write_whole(file: BinaryIO, path: Path, lines: Sequence[bytes]) -> None:
    try:
        with file:
            file.writelines(_pieces(lines))
    except OSError:
        path.unlink()
        raise


def _write_at(descriptor: int, position: int, data: bytes) -> None:
    os.lseek(descriptor, position, os.SEEK_SET)
    while data:
        data = data[os.write(descriptor, data) :]


_open_files: weakref.WeakSet[ArrayFile] = weakref.WeakSet()


@atexit.register
def _flush_all() -> None:
    # Not `close`: exit handlers that run later may still have records to add.
    with contextlib.ExitStack() as each:
        for file in list(_open_files):
            each.callback(file.rescue)
            each.callback(file.flush, asked=False)


def _disown_all() -> None:
    for file in list(_open_files):
        file.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
