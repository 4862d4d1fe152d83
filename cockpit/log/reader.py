"""Read a log file, in any layout, as whole and checked records."""

import gc
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from cockpit.log import older_layouts
from cockpit.log.contents import Log
from cockpit.log.errors import EmptyLogError, LogError, LogWarning
from cockpit.log.paths import find_log
from cockpit.log.records import FORMAT, Record, decode, header, is_header
from cockpit.log.scanner import Scanner
from cockpit.log.unpacking import read_text
from cockpit.log.values import TOO_DEEP
from cockpit.text import counted, printable


class Reading(NamedTuple):
    """A file, as a log and as records, header first."""

    log: Log
    records: list[Record]
    append_at: int | None
    """The byte after the last whole record, or None if the file is not in the writer's layout."""


def read_log(path: str | os.PathLike[str]) -> Log:
    """Read the log at `path`, with or without `.json`, plain or gzipped, in any layout.

    A log that is cut off gives its whole records and a `LogWarning`.

    Raises:
        LogError: The file is missing, empty, foreign, damaged, too large or from a newer Cockpit.
    """
    return read_records(path).log


@contextmanager
def collector_paused() -> Iterator[None]:
    # Records hold no cycles, and searching them again and again costs more than parsing them.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def read_records(logpath: str | os.PathLike[str], is_own: bool = False) -> Reading:
    """As `read_log`, but with every record as it stands, those of unknown kinds too.

    Args:
        is_own: The run that wrote it goes on, so it may be of any size.
    """
    path = Path(logpath)
    try:
        path = find_log(logpath)
        text = read_text(path, is_own)
        scanner = Scanner(text.content)
        records = _records(scanner)
    except LogError:
        raise
    except OSError as error:
        raise LogError(f"{path}: cannot be read: {error.strerror or error}") from error
    except MemoryError:
        raise LogError(f"{path}: does not fit into memory") from None
    except ValueError as error:
        raise LogError(f"{path}: {error}") from None

    cut_off = scanner.cut_off or text.cut_off
    if not records:
        cause = "is cut off before the end of its first record" if cut_off else "is empty"
        raise EmptyLogError(f"{path}: {cause}")
    if cut_off:
        whole = counted(len(records) - 1, "whole record")
        message = f"{path}: is cut off; read the {whole} before the cut"
        warnings.warn(printable(message), LogWarning, stacklevel=4)
    log = Log(path.absolute())
    for record in records:
        log.add(record)
    appendable = text.verbatim and scanner.as_written
    return Reading(log, records, scanner.end if appendable else None)


def _records(scanner: Scanner) -> list[Record]:
    if scanner.opening == "[":
        return list(_todays_records(scanner))
    if scanner.opening == "{":
        return _older_records(scanner)
    if scanner.opening in ("/", "#"):
        raise ValueError("not a Cockpit log: it starts with a comment, and JSON has none")
    if scanner.opening:
        raise ValueError(f"not a Cockpit log: it starts with {scanner.opening!r}, not with '['")
    return []


def _todays_records(scanner: Scanner) -> Iterator[Record]:
    for position, raw in enumerate(scanner):
        if position == 0 and not is_header(raw):
            raise ValueError(f'not a Cockpit log: its first record lacks "format": "{FORMAT}"')
        if position > 0 and is_header(raw):
            raise ValueError(f"line {scanner.line}: a second header; keep each run in its own file")
        yield _on_line(scanner, decode, raw)


def _older_records(scanner: Scanner) -> list[Record]:
    records: list[Record] = []
    for step, entries in scanner:
        if not records and not older_layouts.is_step(step):
            raise ValueError(
                "not a Cockpit log: it is neither a JSON array of records nor an object of steps"
            )
        records.append(_on_line(scanner, older_layouts.convert, step, entries))
    if not records:
        return []
    if not any(map(older_layouts.is_from_cockpit, records)):
        raise ValueError("not a Cockpit log: it holds no quantity or metric that Cockpit knows")
    records.sort(key=lambda record: record["step"])
    return [header([]), *records]


def _on_line(scanner: Scanner, read: Callable[..., Record], *item: Any) -> Record:
    try:
        return read(*item)
    except RecursionError:
        raise ValueError(f"line {scanner.line}: a value is {TOO_DEEP}") from None
    except ValueError as error:
        raise ValueError(f"line {scanner.line}: {error}") from None
