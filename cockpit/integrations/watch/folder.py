"""A folder with a log for each model, as `cockpit.watch` and `cockpit watch` fill it."""

import atexit
import logging
import multiprocessing.util
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from cockpit.cockpit import Cockpit
from cockpit.diagnosis import FindingError
from cockpit.errors import CockpitWarning
from cockpit.integrations.session import Session, warn
from cockpit.integrations.watch.discovery import Trainee
from cockpit.integrations.watch.journal import Journal
from cockpit.integrations.watch.watcher import Watcher
from cockpit.log import log_path
from cockpit.log.errors import LogWarning
from cockpit.ranks import is_in_a_job
from cockpit.text import unused_name

# A program that makes a model for each task or client has thousands.
MOST_LOGS = 32


class Folder:
    """Watches the process from now on, until `close` or its end. An earlier one is closed.

    Args:
        is_midway: The program may have made its optimizers already.
        loading: The seconds that it took to import Cockpit.
    """

    _active: "Folder | None" = None

    def __init__(
        self,
        path: Path,
        options: dict[str, Any],
        journal: Journal,
        is_midway: bool = False,
        loading: float = 0.0,
    ) -> None:
        if Folder._active is not None:
            Folder._active.close()
        self._path, self._options, self._journal = path, options, journal
        self._names, self._pid = set[str](), os.getpid()
        self._watcher: Watcher | None = Watcher(self, loading=loading)
        if is_midway:
            self._watcher.expect_those_that_exist()
        self._console = logging.StreamHandler(sys.stderr)
        Folder._active = self

    def new(self, trainee: Trainee) -> tuple[Session, int] | None:
        taken = self._names | self._journal.names()
        if len(taken) >= MOST_LOGS:
            warn(f"Cockpit watches the first {MOST_LOGS} models only.")
            return None
        name = unused_name(trainee.name, taken)
        self._names.add(name)
        is_silent = is_in_a_job() and torch.distributed.get_rank() > 0
        path = log_path(self._path / f"{name}.json")
        self._journal.add(None if is_silent else path)
        self._use_standard_error()
        return Session.for_one_model(path, self._options, is_first=not taken), 0

    def opened(self) -> None:
        # Ahead of what the Cockpit has just registered. A forked process runs only the second.
        atexit.unregister(self.at_exit)
        atexit.register(self.at_exit)
        multiprocessing.util.Finalize(self, self.at_exit, exitpriority=0)

    def discard(self, session: Session) -> None:
        if Path(session.logpath).stem in self._journal.names():
            Path(session.logpath).unlink(missing_ok=True)

    def cockpits(self) -> dict[str, Cockpit]:
        sessions = self._watcher.next_steps() if self._watcher else {}
        return {Path(session.logpath).stem: session.current for session in sessions}

    def close(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            Folder._active = None
            atexit.unregister(self.at_exit)
            try:
                watcher.close()
            finally:
                self._restore_logging()
                self._journal.end()

    def at_exit(self) -> None:
        if os.getpid() == self._pid:
            with suppress(FindingError):  # It was printed, and the exit status is the script's.
                self.close()

    def _use_standard_error(self) -> None:
        """The script may log to its standard output, or nowhere, and make warnings errors."""
        logger = logging.getLogger("cockpit")
        if not logger.handlers:
            logger.addHandler(self._console)
            logger.setLevel(logging.WARNING)
            logger.propagate = False
        for category in CockpitWarning, LogWarning:
            warnings.filterwarnings("default", category=category)

    def _restore_logging(self) -> None:
        if self._console in (logger := logging.getLogger("cockpit")).handlers:
            logger.removeHandler(self._console)
            logger.setLevel(logging.NOTSET)
            logger.propagate = True

    @classmethod
    def _after_fork(cls) -> None:
        """The parent's logs are not the child's to write."""
        if (folder := cls._active) is not None and folder._watcher is not None:
            folder._watcher.start_afresh()
            folder._pid = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Folder._after_fork)
