"""Read a text file so that the way it was saved does not change its characters."""

import codecs
import gzip
import unicodedata
import zlib
from pathlib import Path

from cockpit.data import DataError

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_text(file: Path) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte-order mark, plain or gzipped.

    Line ends become "\\n", and accents are composed. Other encodings cannot be told apart.
    """
    content = _read_bytes(file)
    encoding = next((name for marks, name in _MARKS if content.startswith(marks)), "utf-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise DataError(
            f"{file}: line {line} has the byte {content[error.start]:#04x}, which is not "
            f"{encoding.upper()}; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise DataError(f"{file}: has NUL bytes, so it is binary or UTF-16; save it as UTF-8")
    # Files that were joined have a byte-order mark at each seam.
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def _read_bytes(file: Path) -> bytes:
    try:
        content = file.read_bytes()
        return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{file}: is a damaged gzip file ({error})") from error
    except OSError as error:
        raise DataError(f"{file}: cannot be read: {error.strerror or error}") from error
