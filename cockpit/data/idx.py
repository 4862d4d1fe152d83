"""MNIST, Fashion-MNIST and the like: four IDX files, each a type, a shape and the values."""

import gzip
import io
import math
import os
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from cockpit.data.download import download
from cockpit.data.splits import HELD_OUT_EVERY, Bytes, DataError, Splits, make_splits

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTE = 0x08
_WIDER_TYPES = {0x09: "int8", 0x0B: "int16", 0x0C: "int32", 0x0D: "float32", 0x0E: "float64"}
_CHUNK = 2**20
_NAME = re.compile(
    r"(?P<prefix>\w[\w.-]*[-_.])?(?P<split>train|t10k|test)[-_.](?P<content>images|labels)"
    r"([-_.]idx[13])?([-_.]ubyte)?(?P<packed>\.gz)?"
)
_USUAL_NAMES = {
    ("train", "images"): "train-images-idx3-ubyte",
    ("train", "labels"): "train-labels-idx1-ubyte",
    ("test", "images"): "t10k-images-idx3-ubyte",
    ("test", "labels"): "t10k-labels-idx1-ubyte",
}
# The folder itself; then torchvision's raw/ and MNIST/raw/, and archives unpacked a folder each.
_PLACES = ("*", "*/*", "*/raw/*")


def load_idx_folder(folder: str | os.PathLike[str]) -> Splits:
    """The data set in `folder`. A sixth of its training images become the validation split.

    The files may be gzipped. Their names may have a prefix, capitals, `test` for `t10k`, and dots
    or underscores for dashes.

    Raises:
        DataError: A file is missing, cut off or foreign, or does not fit the others.
    """
    folder = Path(folder).expanduser()
    train, test = read_folder(folder)
    if (size := train[0].shape[1:]) != (test_size := test[0].shape[1:]):
        raise DataError(f"{folder}: its training images are {size}, its test images {test_size}")
    if len(train[1]) < HELD_OUT_EVERY:
        raise DataError(f"{folder}: it takes {HELD_OUT_EVERY} training images to hold one out")
    return make_splits(train, test)


def read_folder(folder: Path) -> list[tuple[Bytes, Bytes]]:
    """The images and labels for training, then those for testing."""
    files = _find_files(folder)
    return [read_pair(files[s, "images"], files[s, "labels"]) for s in ("train", "test")]


def read_pair(image_file: Path, label_file: Path) -> tuple[Bytes, Bytes]:
    images, labels = read_idx(image_file, 3), read_idx(label_file, 1)
    if len(images) != len(labels):
        raise DataError(
            f"{label_file}: holds {len(labels):,} labels "
            f"for the {len(images):,} images of {image_file.name}"
        )
    return images, labels


def _find_files(folder: Path) -> dict[tuple[str, str], Path]:
    if not folder.is_dir():
        cause = "is a file; name the folder that holds it" if folder.exists() else "no such folder"
        raise DataError(f"{folder}: {cause}")
    found: dict[tuple[str, str], Path] = {}
    for place in _PLACES:
        if not found:
            found = _recognise(folder, sorted(folder.glob(place)))
    if missing := [name for role, name in _USUAL_NAMES.items() if role not in found]:
        raise DataError(f"{folder}: has no {', '.join(missing)} (plain or .gz)")
    return found


def _recognise(folder: Path, paths: list[Path]) -> dict[tuple[str, str], Path]:
    """The file for each split and content. A plain one goes before its gzipped twin."""
    named = [(p, name) for p in paths if (name := _NAME.fullmatch(p.name.lower())) and p.is_file()]
    data_sets = {(_home(path), name["prefix"]): path for path, name in named}
    if len(data_sets) > 1:
        first, second, *_ = (path.relative_to(folder) for path in data_sets.values())
        raise DataError(
            f"{folder}: holds several data sets, such as {first} and {second}; "
            "name a folder with only one"
        )
    named.sort(key=lambda pair: not pair[1]["packed"])
    return {(name["split"].replace("t10k", "test"), name["content"]): p for p, name in named}


def _home(path: Path) -> Path:
    """The folder of a file's data set, passing over one that is named after the file."""
    return path.parent.parent if _NAME.fullmatch(path.parent.name.lower()) else path.parent


def load_mnist(root: str | os.PathLike[str], patience: float = 5.0) -> Splits:
    """MNIST from torchvision's folder under `root`, which is downloaded if need be.

    Args:
        patience: Seconds without new data after which to give up. A slow download goes on.

    Raises:
        DataError: The download failed or stalled, or an earlier one is damaged.
    """
    root = Path(root).expanduser()
    raw = root / "MNIST" / "raw"
    try:
        _find_files(raw)
    except DataError:
        try:
            download("MNIST", root, patience)
        except DataError as error:
            raise DataError(f"MNIST cannot be downloaded: {error}") from error
    return load_idx_folder(raw)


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
