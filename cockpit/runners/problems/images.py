"""The image data sets, split, prepared and augmented as in DeepOBS."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cockpit.data import DataError, load_digits
from cockpit.data.download import download
from cockpit.runners.problems.batches import Data, Samples
from cockpit.runners.problems.image_files import (
    Found,
    Reader,
    read_cifar,
    read_idx_files,
    read_svhn,
)

Channels = tuple[float, float, float]

# Seconds without new data after which a download is given up.
PATIENCE = 8.0
_PADDING = 2
# How far the factors on brightness, contrast and saturation range around 1.
_JITTER = (63 / 255, 0.8, 0.5)
_LUMA = (0.2989, 0.587, 0.114)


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
_CIFAR10_BATCHES = [f"data_batch_{n}" for n in range(1, 6)]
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
    partial(read_cifar, *_CIFAR10_FILES, _CIFAR10_BATCHES, "test_batch", "labels"),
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


def augment(images: Tensor, flip: bool) -> Tensor:
    """DeepOBS's augmentation, on a whole batch (B, 3, H, W) in [0, 1] with draws for each image."""
    # torchvision draws once per call, and a call for each image would hold up a GPU.
    count = len(images)
    corners = torch.randint(2 * _PADDING + 1, (count, 2))
    flipped = torch.rand(count) < (0.5 if flip else 0.0)
    factors = 1 + torch.tensor(_JITTER) * (2 * torch.rand(count, 3) - 1)
    order = torch.rand(count, 3).argsort(1)
    return jitter(crop(images, corners, flipped), factors, order)


def crop(images: Tensor, corners: Tensor, flipped: Tensor) -> Tensor:
    """Pad with zeros, cut out the old size from `corners` (B, 2), and mirror where `flipped`."""
    count, _, height, width = images.shape
    windows = functional.pad(images, [_PADDING] * 4).unfold(2, height, 1).unfold(3, width, 1)
    cropped = windows[torch.arange(count), :, corners[:, 0], corners[:, 1]]
    return torch.where(flipped.view(-1, 1, 1, 1), cropped.flip(-1), cropped)


def jitter(images: Tensor, factors: Tensor, order: Tensor) -> Tensor:
    """Scale brightness (0), contrast (1) and saturation (2) by `factors` (B, 3), in `order`.

    Each moves an image away from a reference: black, its mean grey, or its grey version.
    """
    for turn in order.unbind(1):
        kind, factor = turn.view(-1, 1, 1, 1), factors.gather(1, turn[:, None]).view(-1, 1, 1, 1)
        grey = (images * torch.tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
        reference = (kind == 1) * grey.mean((2, 3), keepdim=True) + (kind == 2) * grey
        images = torch.lerp(reference, images, factor).clamp_(0, 1)
    return images
