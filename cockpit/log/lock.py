"""One writer for a log, by a lock on the log itself.

The system frees it when its process dies, and there is no lock file to be left behind.
"""

import contextlib
import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path

from cockpit.log.errors import LogError
from cockpit.log.paths import numbered_path

if sys.platform == "win32":
    import msvcrt

    # Windows locks bar readers too, so take a byte that they do not reach.
    _LOCKED_BYTE = 2**40

    def _try_lock(descriptor: int) -> bool:
        try:
            os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except OSError as error:
            return not isinstance(error, PermissionError)
        return True

    def _unlock(descriptor: int) -> None:
        os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _try_lock(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Some cluster file systems have no locks. Better an unguarded log than none.
            return not isinstance(error, BlockingIOError)
        return True

    def _unlock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def claim(path: Path) -> int:
    """Open and lock the file at `path`, making it and its folders if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666)
        if not _lock_despite_garbage(descriptor):
            os.close(descriptor)
            raise LogError(
                f"{path}: another Cockpit is writing this log; "
                "its close() frees the path, or choose another"
            )
        # The last holder may have moved the file away between our opening and locking it.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        release(descriptor)


def claim_empty(path: Path, is_spare: Callable[[int], bool] | None = None) -> int:
    """As `claim`, but what is at `path` first moves to a numbered name, unless it `is_spare`."""
    while os.fstat(descriptor := claim(path)).st_size > 0:
        if is_spare is not None and is_spare(descriptor):
            try:
                os.ftruncate(descriptor, 0)
            finally:
                release(descriptor)
        elif sys.platform == "win32":
            # Windows renames no open file, and so never one that another writer has just taken.
            release(descriptor)
            path.rename(numbered_path(path))
        else:
            try:
                path.rename(numbered_path(path))
            finally:
                release(descriptor)
    return descriptor


def release(descriptor: int) -> None:
    # Closing alone would leave the lock with a child that has only just been forked.
    with contextlib.suppress(OSError):
        _unlock(descriptor)
    with contextlib.suppress(OSError):
        os.close(descriptor)


def _lock_despite_garbage(descriptor: int) -> bool:
    # A notebook cell that runs again leaves its last writer in a reference cycle. If a
    # finalizer held that writer, it takes a second collection.
    for _ in range(2):
        if _try_lock(descriptor):
            return True
        gc.collect()
    return _try_lock(descriptor)
