"""The names of log files."""

import os
from itertools import count
from pathlib import Path

from cockpit.log.errors import LogError, LogNotFoundError

_SUFFIXES = (".json", ".json.gz")


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Resolve a leading `~`. Unlike `Path.expanduser`, leave a name like `~draft` as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def log_path(logpath: str | os.PathLike[str]) -> Path:
    """The file that `logpath` names: `.json` is appended unless it, or `.json.gz`, is there.

    Other dots are part of the name: `runs/lr0.1` is `runs/lr0.1.json`.
    """
    path = expand_home(logpath)
    if path.name in ("", ".."):
        raise LogError(f"{path}: is a folder; name a log, such as {path / 'run'}")
    if path.name.lower().endswith(_SUFFIXES):
        return path
    return path.with_name(f"{path.name}.json")


def log_stem(logpath: str | os.PathLike[str]) -> str:
    """The log's name without folder, `.json` and `.gz`, for titles and for files beside it."""
    name = log_path(logpath).name
    return name[: name.lower().rindex(".json")]


def packed_path(path: Path) -> Path:
    """Where `gzip` puts the file."""
    return path.with_name(f"{path.name}.gz")


def find_log(logpath: str | os.PathLike[str]) -> Path:
    """The existing file that `logpath` stands for."""
    path, literal = log_path(logpath), expand_home(logpath)
    for candidate in (path, packed_path(path), literal):
        if candidate.is_file():
            return candidate
    if literal.is_dir():
        raise LogError(f"{literal}: is a folder; name a log in it")
    if literal.exists():
        raise LogError(f"{literal}: is not a regular file")
    raise LogNotFoundError(f"{path}: no such log")


def numbered_path(path: Path) -> Path:
    """The first free name for a log that has to make way."""
    # With a bare number, the old log of `lr0` would pass for that of `lr0.1`.
    names = (path.with_name(f"{log_stem(path)}.old{number}.json") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))
