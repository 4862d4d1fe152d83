"""From a file to its text, through gzip and whichever Unicode encoding an editor chose."""

import codecs
import gzip
import json
import os
import re
import zlib
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

LIMIT_VARIABLE = "COCKPIT_MAX_LOG_MB"
DEFAULT_LIMIT_MB = 1000

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 20
_BEST_PACKING = 100
# The end of a log, with any of its bytes already overwritten by the start of the next record.
_ENDING = re.compile(rb"\}[\n,][\]\n][\n{]")


class Text(NamedTuple):
    content: str
    verbatim: bool
    """Whether each character is the byte at the same position in the file."""
    cut_off: bool
    """Whether the gzip stream ends early."""


def read_text(path: Path, any_size: bool = False) -> Text:
    """Raises ValueError with the cause, or OSError. `any_size` still refuses a gzip bomb."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size  # Before `peek` buffers anything: the log may grow.
        limit = max(size_limit(), any_size * size * _BEST_PACKING)
        _check_size(size, limit)
        packed = file.peek().startswith(_GZIP_MAGIC)
        data, cut_off = _unpack(file, limit) if packed else (_snapshot(file, size), False)
    try:
        content = decode(data, final=False)  # A cut may fall inside a character.
    except ValueError as error:
        raise ValueError(f"not a Cockpit log: {error}") from None
    verbatim = not packed and len(content) == len(data)
    # After a power cut, a file can end in blocks of zeros.
    return Text(content.rstrip("\0"), verbatim, cut_off)


def decode(data: bytes, final: bool = True) -> str:
    """UTF-8, UTF-16 or UTF-32. Raises ValueError with the line of a byte that does not fit."""
    try:
        return codecs.getincrementaldecoder(json.detect_encoding(data))().decode(data, final)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ValueError(
            f"line {line} has the byte {error.object[error.start]:#04x}, which is not "
            f"{error.encoding.upper()}; save the file as UTF-8"
        ) from None


def size_limit() -> int:
    setting = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_MB)
    if not setting.isdecimal():
        raise ValueError(f"{LIMIT_VARIABLE} must be a whole number of megabytes, not {setting!r}")
    return int(setting) * 10**6


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(
            f"its unpacked size is over the limit of {limit // 10**6} MB; "
            f"set {LIMIT_VARIABLE} to raise it"
        )


def _snapshot(file: BufferedReader, size: int) -> bytes:
    """The file as it was at `size`. Reading on could append records to a stale bracket."""
    data = file.read(size)
    if os.fstat(file.fileno()).st_size > size and _ENDING.fullmatch(data[-4:]):
        return data[:-4] + b"}\n]\n"
    return data


def _unpack(file: BufferedReader, limit: int) -> tuple[bytes, bool]:
    chunks, size, cut_off = [], 0, False
    try:
        with gzip.GzipFile(fileobj=file) as stream:
            # Unlike `read`, `read1` hands over everything before a cut.
            while chunk := stream.read1(_CHUNK):
                size += len(chunk)
                _check_size(size, limit)
                chunks.append(chunk)
    except EOFError:
        cut_off = True
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"the gzip data is damaged ({error})") from None
    return b"".join(chunks), cut_off
