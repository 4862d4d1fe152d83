"""One file in MNIST's IDX format: a type, a shape, and the values."""

import gzip
import io
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from cockpit.data.errors import DataError
from cockpit.data.splits import Bytes

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTE = 0x08
_WIDER_TYPES = {0x09: "int8", 0x0B: "int16", 0x0C: "int32", 0x0D: "float32", 0x0E: "float64"}
_CHUNK = 2**20


def read_idx(path: Path, dimensions: int) -> Bytes:
    """The bytes of an IDX file with that many dimensions, gzipped or not, whatever its name."""
    try:
        with path.open("rb") as file:
            return _parse(_unpacked(file), dimensions)
    except DataError as error:
        cause = str(error)
    except EOFError:
        cause = "is cut off; download it again"
    except (gzip.BadGzipFile, zlib.error) as error:
        cause = f"is a damaged gzip file ({error}); download it again"
    except OSError as error:
        cause = f"cannot be read: {error.strerror or error}"
    raise DataError(f"{path}: {cause}")


def _unpacked(file: io.BufferedReader) -> io.BufferedIOBase:
    # Browsers unpack a download and keep its .gz, so the content decides.
    return gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file


def _parse(stream: io.BufferedIOBase, dimensions: int) -> Bytes:
    zero, kind, found = struct.unpack(">HBB", _take(stream, 4))
    if zero or kind not in (_UNSIGNED_BYTE, *_WIDER_TYPES):
        raise DataError("is not an IDX file")
    if kind != _UNSIGNED_BYTE:
        raise DataError(f"holds {_WIDER_TYPES[kind]} values, but only unsigned bytes are read")
    if found != dimensions:
        raise DataError(f"holds a {found}-D array where a {dimensions}-D one belongs")
    shape = struct.unpack(f">{dimensions}I", _take(stream, 4 * dimensions))
    if 0 in shape:
        raise DataError(f"holds no values: its shape is {shape}")
    values = _take(stream, math.prod(shape))
    if stream.read(1):
        raise DataError(f"holds more values than its shape {shape} has room for")
    return np.frombuffer(values, np.uint8).reshape(shape)


def _take(stream: io.BufferedIOBase, size: int) -> bytearray:
    # In chunks, because a damaged header can ask for more than any memory holds.
    taken = bytearray()
    while len(taken) < size:
        if not (chunk := stream.read(min(_CHUNK, size - len(taken)))):
            raise EOFError
        taken += chunk
    return taken
