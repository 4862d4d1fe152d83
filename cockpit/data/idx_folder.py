"""A folder with the four IDX files of MNIST, Fashion-MNIST, KMNIST or the like."""

import os
import re
from pathlib import Path

from cockpit.data.download import download
from cockpit.data.errors import DataError
from cockpit.data.idx_file import read_idx
from cockpit.data.splits import HELD_OUT_EVERY, Bytes, Splits, make_splits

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
    files = find_files(folder)
    train, test = (read_pair(files[s, "images"], files[s, "labels"]) for s in ("train", "test"))
    if (size := train[0].shape[1:]) != (test_size := test[0].shape[1:]):
        raise DataError(f"{folder}: its training images are {size}, its test images {test_size}")
    if len(train[1]) < HELD_OUT_EVERY:
        raise DataError(f"{folder}: it takes {HELD_OUT_EVERY} training images to hold one out")
    return make_splits(train, test)


def read_pair(image_file: Path, label_file: Path) -> tuple[Bytes, Bytes]:
    images, labels = read_idx(image_file, 3), read_idx(label_file, 1)
    if len(images) != len(labels):
        raise DataError(
            f"{label_file}: holds {len(labels):,} labels "
            f"for the {len(images):,} images of {image_file.name}"
        )
    return images, labels


def find_files(folder: Path) -> dict[tuple[str, str], Path]:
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
        find_files(raw)
    except DataError:
        try:
            download("MNIST", root, patience)
        except DataError as error:
            raise DataError(f"MNIST cannot be downloaded: {error}") from error
    return load_idx_folder(raw)
