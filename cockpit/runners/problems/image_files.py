"""The files of the image data sets, as published. A reader returns None if there are none."""

import pickle
import re
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cockpit.data import DataError
from cockpit.data.idx import read_folder
from cockpit.errors import reason_of


class Labelled(NamedTuple):
    """Images (N, channels, height, width) as bytes, and their classes (N,)."""

    images: Tensor
    labels: Tensor


class Found(NamedTuple):
    place: Path
    train: Labelled
    test: Labelled


Reader = Callable[[Path], Found | None]

# MNIST and Fashion-MNIST have the same file names, so their first training labels tell them apart.
_FIRST_LABELS = {
    "MNIST": [5, 0, 4, 1, 9, 2, 1, 3, 1, 4],
    "Fashion-MNIST": [9, 0, 0, 3, 0, 2, 7, 2, 5, 5],
}
_FULL_IDX_SIZE = 60_000
_IDX_NAME = re.compile(r"(train|t10k|test)[-_.](images|labels)([-_.]idx[13])?([-_.]ubyte)?(\.gz)?$")


def read_idx_files(name: str, folders: Sequence[str], data_dir: Path) -> Found | None:
    """From one of `folders` in `data_dir`, in any case, or else from `data_dir` itself."""
    inside = sorted(data_dir.iterdir()) if data_dir.is_dir() else []
    places = [path for path in inside if path.name.lower() in folders and path.is_dir()]
    # Not "**" in data_dir: its other folders hold other data sets.
    candidates = [*((p, "**/") for p in places), (data_dir, ""), (data_dir / "raw", "")]
    for place, depth in candidates:
        if any(map(_looks_like_idx, place.glob(f"{depth}*"))):
            train, test = (_labelled(images[:, None], y) for images, y in read_folder(place))
            _check_identity(name, train.labels, place)
            return Found(place, train, test)
    return None


def _looks_like_idx(path: Path) -> bool:
    name = path.name.lower()
    # Some archives unpack each file into a folder of its name.
    return bool(_IDX_NAME.search(name)) and (path.is_file() or name.endswith("ubyte"))


def _check_identity(name: str, labels: Tensor, place: Path) -> None:
    start = labels[:10].tolist()
    actual = next((known for known, first in _FIRST_LABELS.items() if first == start), None)
    if actual != name and (actual is not None or len(labels) == _FULL_IDX_SIZE):
        raise DataError(f"{place}: holds {actual or 'another data set'}, not {name}")


class _ArraysOnly(pickle.Unpickler):
    """CIFAR's files are pickles, and a pickle may name any function to call."""

    def find_class(self, module: str, name: str) -> Any:
        for_arrays = name in ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar")
        is_numpy = module == "numpy" or module.startswith(("numpy.core.", "numpy._core."))
        if (is_numpy and for_arrays) or (module, name) == ("_codecs", "encode"):
            if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
                module = module.replace("numpy.core.", "numpy._core.")
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no array needs")


def read_cifar(
    folder: str, archive: str, train: Sequence[str], test: str, label_key: str, data_dir: Path
) -> Found | None:
    """The "python version": its folder, in or as `data_dir`, or the archive as downloaded."""

    def parse(stream: IO[bytes]) -> Labelled:
        batch = _ArraysOnly(stream, encoding="latin1").load()
        batch = {k.decode() if isinstance(k, bytes) else k: value for k, value in batch.items()}
        return _labelled(np.asarray(batch["data"]).reshape(-1, 3, 32, 32), batch[label_key])

    names, batches = [*train, test], {}
    unpacked = (p for p in (data_dir / folder, data_dir) if any((p / n).is_file() for n in names))
    if place := next(unpacked, None):
        for name in (name for name in names if (place / name).is_file()):
            with _reading(place / name), (place / name).open("rb") as file:
                batches[name] = parse(file)
    elif (place := data_dir / archive).is_file():
        with _reading(place), tarfile.open(place) as tar:
            for member in tar:
                if (name := Path(member.name).name) in names and (inner := tar.extractfile(member)):
                    batches[name] = parse(inner)
    else:
        return None
    if missing := [name for name in names if name not in batches]:
        raise DataError(f"{place}: has no {', '.join(missing)}")
    images, labels = zip(*(batches[name] for name in train), strict=True)
    return Found(place, Labelled(torch.cat(images), torch.cat(labels)), batches[test])


def read_svhn(data_dir: Path) -> Found | None:
    """The two MATLAB files of cropped digits, in `data_dir` or its folder `svhn`."""
    from scipy.io import loadmat

    def parse(file: Path) -> Labelled:
        if not file.is_file():
            raise DataError(f"{file.parent}: has no {file.name}")
        with _reading(file):
            content = loadmat(file)
            labels = content["y"].ravel()
            # The digit 0 has the label 10.
            return _labelled(content["X"].transpose(3, 2, 0, 1), np.where(labels == 10, 0, labels))

    for place in data_dir, data_dir / "svhn", data_dir / "SVHN":
        files = place / "train_32x32.mat", place / "test_32x32.mat"
        if any(file.exists() for file in files):
            return Found(place, *map(parse, files))
    return None


def _labelled(images: np.ndarray, labels: Any) -> Labelled:
    if images.dtype != np.uint8 or len(images) != len(labels):
        raise ValueError(f"it has {len(images)} images of {images.dtype} and {len(labels)} labels")
    pixels = torch.from_numpy(np.require(images, requirements=["C", "W"]))
    return Labelled(pixels, torch.from_numpy(np.array(labels, np.int64)))


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise DataError(f"{file}: cannot be read: {error.strerror}") from error
    except Exception as error:  # damaged pickles and MATLAB files raise all kinds
        raise DataError(
            f"{file}: is damaged or of another kind ({reason_of(error)}); download it again"
        ) from error
