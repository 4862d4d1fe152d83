"""The logs that a server may show: the one it was given, or those inside its folder."""

import gzip
import json
import os
import re
import stat
import zlib
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path

from cockpit.log import LogNotFoundError, log_stem
from cockpit.log.paths import expand_home, find_log, json_files, stamp

MOST_RUNS = 2000

_HEAD = 4096
# Today's header, or the first step of an older layout.
_LOG_START = re.compile(
    r'\s*(\[\s*\{.*"format"\s*:\s*"cockpit-log"|\{\s*"\d+"\s*:\s*\{)', re.DOTALL
)


class Catalogue:
    """Names for logs. A request can only pick one of them, and so never names a path."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = expand_home(path).absolute()
        self._is_folder: bool | None = None
        self._files: dict[str, Path] = {}

    @property
    def is_folder(self) -> bool:
        """The path may come to exist only once training starts. What it is first, it stays."""
        if self._is_folder is None and self.path.is_dir():
            self._is_folder, self.path = True, self.path.resolve()
        elif self._is_folder is None and is_log_there(self.path):
            self._is_folder = False
        return bool(self._is_folder)

    def scan(self) -> dict[str, float]:
        """The time of the last change of each log, by its name."""
        if not self.is_folder:
            self._files = {}
            return {log_stem(self.path): 0.0}
        files, times = {}, {}
        for file, modified in islice(self._logs(), MOST_RUNS):
            name = file.relative_to(self.path).with_name(log_stem(file) or file.name).as_posix()
            if name not in files:  # `a.json` comes before its twin `a.json.gz`.
                files[name], times[name] = file, modified
        self._files = files
        return dict(sorted(times.items(), key=lambda run: _natural(run[0])))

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
