"""The names of log files, and the files that are found and written beside them."""

import os
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

from cockpit.log.errors import LogError, LogNotFoundError

StrPath = str | os.PathLike[str]

_SUFFIXES = (".json", ".json.gz")


def expand_home(path: StrPath) -> Path:
    """Resolve a leading `~`. Unlike `Path.expanduser`, leave a name like `~draft` as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def log_path(logpath: StrPath) -> Path:
    """The file that `logpath` names: `.json` is appended unless it, or `.json.gz`, is there.

    Other dots are part of the name: `runs/lr0.1` is `runs/lr0.1.json`.
    """
    path = expand_home(logpath)
    if path.name in ("", ".."):
        raise LogError(f"{path}: is a folder; name a log, such as {path / 'run'}")
    if path.name.lower().endswith(_SUFFIXES):
        return path
    return path.with_name(f"{path.name}.json")


def log_stem(logpath: StrPath) -> str:
    """The log's name without folder, `.json` and `.gz`, for titles and for files beside it."""
    name = log_path(logpath).name
    return name[: name.lower().rindex(".json")]


def run_name(path: Path | None) -> str:
    return "cockpit" if path is None else log_stem(path)


def packed_path(path: Path) -> Path:
    """Where `gzip` puts the file."""
    return path.with_name(f"{path.name}.gz")


def find_log(logpath: StrPath) -> Path:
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


def numbered_path(path: Path, ending: str = ".json") -> Path:
    """The first free name for a log, or a folder of its, that has to make way."""
    # With a bare number, the old log of `lr0` would pass for that of `lr0.1`.
    names = (path.with_name(f"{log_stem(path)}.old{number}{ending}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def json_files(
    folder: Path, onerror: Callable[[OSError], None] | None = None, followlinks: bool = False
) -> Iterator[Path]:
    """All under `folder` that could be logs and are not hidden, sorted. Options are `os.walk`'s."""
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=onerror, followlinks=followlinks):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(_SUFFIXES) and not name.startswith("."):
                yield Path(parent, name)


def stamp(status: os.stat_result) -> tuple[int, ...]:
    """What changes when a file is written or replaced."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def write_file(path: Path, content: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def cannot_write(path: Path, error: OSError) -> str:
    if isinstance(error, FileExistsError | NotADirectoryError):
        return f"{path}: cannot be written: a file is in the place of one of its folders"
    return f"{path}: cannot be written: {error.strerror or error}"


def writable_folder(path: StrPath) -> Path:
    """Its absolute path, if logs can be written there. It need not exist yet."""
    folder = expand_home(path).absolute()
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    if not nearest.is_dir():
        raise LogError(f"{nearest}: is a file; name a folder for the logs")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise LogError(f"{nearest}: cannot be written: Permission denied")
    return folder
