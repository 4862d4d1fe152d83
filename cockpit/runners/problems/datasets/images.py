"""The image data sets, split and prepared as in DeepOBS."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cockpit.data import DataError, load_digits
from cockpit.data.download import download
from cockpit.runners.problems.batches import Data, Samples
from cockpit.runners.problems.datasets.augmentation import augment
from cockpit.runners.problems.datasets.image_files import (
    Found,
    Reader,
    read_cifar,
    read_idx_files,
    read_svhn,
)

Channels = tuple[float, float, float]

# Seconds without new data after which a download is given up.
PATIENCE = 8.0


@dataclass(frozen=True)
class ImageSet:
    name: str
    read: Reader
    # The class in torchvision.datasets, and the keywords of each call that it takes to get it all.
    torchvision_name: str
    # What a user without a network has to put where.
    files: str
    folder: str = ""
    downloads: Sequence[Mapping[str, Any]] = ({},)
    classes: int = 10
    # Colour images have these, and are augmented. Grey ones are only scaled to [0, 1].
    mean_and_std: tuple[Channels, Channels] | None = None
    flip: bool = True

    def load(self, data_dir: Path) -> Data:
        """As many training images as there are test images are held out, chosen by `random`."""
        _, official, test = self._find(data_dir)
        rows = list(range(len(official.labels)))
        random.shuffle(rows)
        held_out = min(len(test.labels), len(rows) // 2)
        valid, train = torch.tensor(rows).split([held_out, len(rows) - held_out])
        plain, augmented = self._prepare, partial(self._prepare, augmented=True)
        shuffled = partial(Samples, shuffle=True, drop_last=True)
        return Data(
            train=shuffled(official.images[train], official.labels[train], augmented),
            valid=shuffled(official.images[valid], official.labels[valid], plain),
            test=Samples(test.images, test.labels, plain, drop_last=True),
            train_eval=shuffled(official.images, official.labels, augmented, limit=held_out),
        )

    def load_unlabelled(self, data_dir: Path) -> Data:
        """For autoencoders: each image is its own target."""
        data = self.load(data_dir)
        splits: tuple[Any, ...] = (data.train, data.valid, data.test, data.train_eval)
        return Data(*(replace(samples, targets=None) for samples in splits))

    def _prepare(self, pixels: Tensor, augmented: bool = False) -> Tensor:
        images = pixels / 255
        if self.mean_and_std is None:
            return images
        mean, std = torch.tensor(self.mean_and_std).view(2, 3, 1, 1)
        return ((augment(images, self.flip) if augmented else images) - mean) / std

    def _find(self, data_dir: Path) -> Found:
        if data_dir.is_file():
            raise DataError(f"{data_dir}: is a file; data_dir names the folder that holds it")
        found = self.read(data_dir)
        if found is None:
            try:
                download(self.torchvision_name, data_dir, PATIENCE, self.downloads)
            except DataError as error:
                raise self._missing(data_dir, str(error)) from error
            if (found := self.read(data_dir)) is None:
                raise self._missing(data_dir, "its files could not be moved there")
        self._check(found)
        return found

    def _missing(self, data_dir: Path, cause: str) -> DataError:
        return DataError(
            f"{self.name} is not in {data_dir} and cannot be downloaded ({cause}). "
            f"Put {self.files} in {data_dir.absolute() / self.folder}, or set data_dir."
        )

    def _check(self, found: Found) -> None:
        shape = (1, 28, 28) if self.mean_and_std is None else (3, 32, 32)
        for images, labels in found.train, found.test:
            if (actual := tuple(images.shape[1:])) != shape:
                raise DataError(f"{found.place}: its images are {actual}, {self.name}'s {shape}")
            if len(outside := labels[(labels < 0) | (labels >= self.classes)]):
                raise DataError(
                    f"{found.place}: has the label {int(outside[0])}, "
                    f"but {self.name} has {self.classes} classes"
                )


def digits(_data_dir: Path) -> Data:
    """The embedded digits. Their splits are fixed, and evaluation leaves no image out."""
    train, valid, test = ((split.images, split.labels) for split in load_digits())
    return Data(train, valid, test)


_IDX_FILES = (
    "train-images-idx3-ubyte, train-labels-idx1-ubyte, t10k-images-idx3-ubyte and "
    "t10k-labels-idx1-ubyte (plain or .gz)"
)
_FASHION_FOLDERS = ("fashionmnist", "fashion-mnist", "fashion_mnist", "fmnist")
_CIFAR10_FILES = ("cifar-10-batches-py", "cifar-10-python.tar.gz")
_CIFAR100_FILES = ("cifar-100-python", "cifar-100-python.tar.gz")

MNIST = ImageSet(
    "MNIST", partial(read_idx_files, "MNIST", ("mnist",)), "MNIST", _IDX_FILES, "MNIST/raw"
)
FASHION_MNIST = ImageSet(
    "Fashion-MNIST",
    partial(read_idx_files, "Fashion-MNIST", _FASHION_FOLDERS),
    "FashionMNIST",
    _IDX_FILES,
    "FashionMNIST/raw",
)
CIFAR10 = ImageSet(
    "CIFAR-10",
    partial(
        read_cifar,
        *_CIFAR10_FILES,
        [f"data_batch_{n}" for n in range(1, 6)],
        "test_batch",
        "labels",
    ),
    "CIFAR10",
    " or ".join(_CIFAR10_FILES),
    mean_and_std=((0.49139968, 0.48215841, 0.44653091), (0.24703223, 0.24348513, 0.26158784)),
)
CIFAR100 = ImageSet(
    "CIFAR-100",
    partial(read_cifar, *_CIFAR100_FILES, ["train"], "test", "fine_labels"),
    "CIFAR100",
    " or ".join(_CIFAR100_FILES),
    classes=100,
    mean_and_std=((0.50707516, 0.48654887, 0.44091784), (0.26733429, 0.25643846, 0.27615047)),
)
SVHN = ImageSet(
    "SVHN",
    read_svhn,
    "SVHN",
    "train_32x32.mat and test_32x32.mat",
    downloads=({"split": "train"}, {"split": "test"}),
    mean_and_std=((0.4376821, 0.4437697, 0.47280442), (0.19803012, 0.20101562, 0.19703614)),
    flip=False,
)
