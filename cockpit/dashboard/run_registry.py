"""The runs of one server, shared by all its pages: the log it was given, or those in its folder."""

import gc
import gzip
import json
import os
import re
import stat
import threading
import time
import zlib
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from cockpit.comparison.discovery import result_beside
from cockpit.dashboard.follower import Follower
from cockpit.dashboard.prepared_run import PreparedRun
from cockpit.dashboard.roster import Outcome, Roster, title_of
from cockpit.dashboard.wire import Json
from cockpit.log import LogNotFoundError, log_stem
from cockpit.log.paths import expand_home, find_log, json_files, log_path, stamp
from cockpit.log.reader import collector_paused

MOST_RUNS = 2000

_HEAD = 4096
# Today's header, or the first step of an older layout.
_LOG_START = re.compile(
    r'\s*(\[\s*\{.*"format"\s*:\s*"cockpit-log"|\{\s*"\d+"\s*:\s*\{)', re.DOTALL
)
POLL_SECONDS = 0.25

_SCAN_SECONDS = 1.0
_LONG_READING_SECONDS = 1.0
_KEPT_SECONDS = 120.0
_GROWING_SECONDS = 30.0
# A file that has not changed for so long is not in the middle of a write.
_SETTLED_SECONDS = 2.0


_NOBODY = Roster({}, {})


class Listing(NamedTuple):
    """The runs as one scan found them.

    Attributes:
        times: When each was last written, by its name.
        labels: What the page calls each.
    """

    is_folder: bool
    times: dict[str, float]
    labels: dict[str, str]
    roster: Roster


class Catalogue:
    """Names for logs. A request can only pick one of them, and so never names a path."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = expand_home(path).absolute()
        self._is_folder: bool | None = None
        self._files: dict[str, Path] = {}
        self._roster = _NOBODY
        self._roster_of: object = None

    @property
    def is_folder(self) -> bool:
        """The path may come to exist only once training starts. What it is first, it stays."""
        if self._is_folder is None and self.path.is_dir():
            self._is_folder, self.path = True, self.path.resolve()
        elif self._is_folder is None and is_log_there(self.path):
            self._is_folder = False
        return bool(self._is_folder)

    def scan(self) -> Listing:
        if not self.is_folder:
            name = log_stem(self.path)
            return Listing(False, {name: 0.0}, {name: self._title}, _NOBODY)
        files, times = {}, {}
        for file, modified in islice(self._logs(), MOST_RUNS):
            name = file.relative_to(self.path).with_name(log_stem(file) or file.name).as_posix()
            if name not in files:  # `a.json` comes before its twin `a.json.gz`.
                files[name], times[name] = file, modified
        self._files = dict(sorted(files.items(), key=lambda run: _natural(run[0])))
        roster = self._current_roster()
        return Listing(True, {name: times[name] for name in self._files}, roster.labels, roster)

    @cached_property
    def _title(self) -> str:
        return title_of(log_path(self.path))

    def _current_roster(self) -> Roster:
        """Made anew only when a log comes or goes, or a result file is written."""
        beside = {n: result for n, file in self._files.items() if (result := result_beside(file))}
        stamps = {n: stamp(status) for n, file in beside.items() if (status := self._status(file))}
        if self._roster_of != (basis := (self._files, list(beside), stamps)):
            results = {name: file if name in stamps else None for name, file in beside.items()}
            self._roster, self._roster_of = Roster(self._files, results), basis
        return self._roster

    def locate(self, name: str) -> Path:
        """The file of a run, as it is now.

        Raises:
            LogError: There is none, or it has become a link that leaves the folder.
        """
        if not self.is_folder:
            return find_log(self.path)
        if name not in self._files or self._status(self._files[name]) is None:
            raise LogNotFoundError("run: no such log")
        return self._files[name]

    def _logs(self) -> Iterator[tuple[Path, float]]:
        # A link to a folder leads outside, or to where the walk gets anyway.
        for file in json_files(self.path, followlinks=False):
            if (status := self._status(file)) and _starts_like_a_log(file, stamp(status)):
                yield file, status.st_mtime

    def _status(self, file: Path) -> os.stat_result | None:
        """None unless it is a regular file that really lies in the folder."""
        try:
            real = file.resolve(strict=True)
            status = real.stat()
        except (OSError, RuntimeError):  # RuntimeError: a loop of links, before Python 3.13.
            return None
        is_inside = real.is_relative_to(self.path)
        return status if is_inside and stat.S_ISREG(status.st_mode) else None


def is_log_there(logpath: Path) -> bool:
    try:
        return bool(find_log(logpath))
    except ValueError:
        return False


@lru_cache(maxsize=2**16)
def _starts_like_a_log(file: Path, _stamp: object) -> bool:
    """Opened again only once it has changed."""
    try:
        with file.open("rb") as stream:
            is_packed = stream.peek().startswith(b"\x1f\x8b")
            head = gzip.GzipFile(fileobj=stream).read1(_HEAD) if is_packed else stream.read(_HEAD)
    except (OSError, EOFError, zlib.error):
        return False
    return bool(_LOG_START.match(head.decode(json.detect_encoding(head), errors="ignore")))


def _natural(name: str) -> list[str | int]:
    """Puts run2 before run10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", name))]


class FollowedRun:
    """A log, and what is prepared of it. Hold `lock` to use either."""

    def __init__(self, follower: Follower, rest: float) -> None:
        self.lock = threading.Lock()
        self.prepared: PreparedRun | None = None
        self.was_read = False
        self.last_used = time.monotonic()
        self._follower, self._rest = follower, rest
        self._due = 0.0

    def refresh(self) -> None:
        """Catch up with the file, unless the last work is too recent."""
        if time.monotonic() < self._due:
            return
        started = time.thread_time()
        if self._follower.poll():
            assert self._follower.log is not None
            self.prepared = PreparedRun(self._follower.log)
        work = time.thread_time() - started
        if self.was_read:
            self.rest_after(work)
        elif work > _LONG_READING_SECONDS:
            gc.collect()  # Once now, or each of its generations would stall a page in turn.
        self.was_read = True

    def rest_after(self, work: float) -> None:
        """Leave the processor to training for a multiple of the `work` just done, in seconds."""
        self._due = max(self._due, time.monotonic() + self._rest * work)

    @property
    def modified(self) -> float:
        """When the file had last been written, as of the latest reading."""
        return self._follower.modified

    @property
    def status(self) -> Json:
        file, age = self._follower, time.time() - self._follower.modified
        tone, text = "", ""
        if file.trouble and file.log is None:
            tone, text = "error", f"This log cannot be shown: {file.trouble}"
            if file.is_absent:
                tone, text = "info", "Waiting for the log. It appears here once training starts."
        elif file.trouble:
            cause = "is gone" if file.is_absent else f"cannot be read now: {file.trouble}"
            tone, text = "warning", f"The log {cause}. This is what it held before."
        elif file.is_torn and age > _SETTLED_SECONDS:
            tone, text = "warning", "The log is cut off. All its whole records are shown."
        is_growing = not file.trouble and age < _GROWING_SECONDS
        return {"tone": tone, "text": text, "is_growing": is_growing, "generation": file.generation}


class RunRegistry:
    """Finds the logs at `path`, and keeps in memory those that pages are looking at.

    Args:
        rest: Work on a growing log is followed by a pause of so many times its length.
    """

    def __init__(self, path: str | os.PathLike[str], rest: float) -> None:
        self.catalogue = Catalogue(path)
        self._rest = rest
        self._lock = threading.Lock()
        self._runs: dict[str, FollowedRun] = {}
        self._listing = Listing(False, {}, {}, _NOBODY)
        self._outcomes: dict[str, tuple[float, Outcome]] = {}
        self._scan_due = self._outcomes_due = 0.0

    def listing(self) -> Listing:
        with self._lock:
            if (now := time.monotonic()) >= self._scan_due:
                before, self._listing = self._listing, self.catalogue.scan()
                if self._listing.is_folder != before.is_folder:
                    self._runs = {}  # The log that was waited for has turned out to be a folder.
                # The roster is work that is done once, and no reason to look less often.
                is_usual = self._listing.roster is before.roster
                spent = time.monotonic() - now
                pause = (10 if is_usual else 1) * self._rest * spent
                self._scan_due = now + max(_SCAN_SECONDS, pause)
            return self._listing

    def outcomes(self, listing: Listing) -> dict[str, Outcome]:
        """How the logs without a result file end. Each call reads for a while, and no longer."""
        names, started = listing.roster.without_result, time.thread_time()
        for name in names if time.monotonic() >= self._outcomes_due else ():
            if (work := time.thread_time() - started) > _LONG_READING_SECONDS:
                self._outcomes_due = time.monotonic() + self._rest * work
                break
            if name not in self._outcomes or self._outcomes[name][0] != listing.times[name]:
                self._read_outcome(name)
        return {name: self._outcomes[name][1] for name in names if name in self._outcomes}

    def _read_outcome(self, name: str) -> None:
        # A log that has ended is not worth its memory, unless a page shows it.
        is_kept = name in self._runs or name in self._outcomes
        run = (self.run(name) if is_kept else None) or self._follow(name)
        with run.lock:
            run.refresh()
            found = run.prepared.outcome if run.prepared else Outcome()
            self._outcomes[name] = run.modified, found._replace(trouble=run.status["text"])

    def _follow(self, name: str) -> FollowedRun:
        return FollowedRun(Follower(partial(self.catalogue.locate, name)), self._rest)

    def run(self, name: str) -> FollowedRun | None:
        """None unless the catalogue lists `name`, or did so while a page was watching it."""
        with self._lock:
            if name in self._listing.times and name not in self._runs:
                self._runs[name] = self._follow(name)
            if name not in self._runs:
                return None
            now = self._runs[name].last_used = time.monotonic()
            self._runs = {n: r for n, r in self._runs.items() if now - r.last_used < _KEPT_SECONDS}
            return self._runs[name]

    def load_named_log(self) -> str:
        """Read a log that was named, before any page asks. Returns a remark if it is absent.

        Raises:
            ValueError: The file is there, and cannot be shown.
        """
        is_folder, names, *_ = self.listing()
        if is_folder:
            path = self.catalogue.path
            hint = "; add .json to see the log of that name" if is_log_there(path) else ""
            return "" if names else f"{path}: holds no log yet{hint}"
        run = self.run(next(iter(names)))
        assert run is not None
        with run.lock:
            run.refresh()
            tone, text = run.status["tone"], run.status["text"]
        if tone == "error":
            raise ValueError(f"{self.catalogue.path}: {text.partition(': ')[2]}")
        return f"{self.catalogue.path}: no log yet; waiting for one" if tone == "info" else ""

    @collector_paused()
    def prepare_overviews(self) -> None:
        """Get the first view of each log that has been read ready for a page to come."""
        for run in list(self._runs.values()):
            with run.lock:
                if run.prepared is not None:
                    run.prepared.view("overview", log_steps=False)
