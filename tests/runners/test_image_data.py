import hashlib
import io
import os
import pickle
import random
import shutil
import tarfile
import threading
import urllib.error
import urllib.request

import pytest
import torch
import torchvision
from torchvision.transforms.v2 import functional as vision

from cockpit.data import DataError
from cockpit.runners.problems.images import (
    CIFAR10,
    CIFAR100,
    FASHION_MNIST,
    MNIST,
    SVHN,
    augment,
    crop,
    jitter,
)
from tests.runners.data_files import pixels, write_cifar10, write_cifar100, write_idx, write_svhn

FASHION_LABELS = [9, 0, 0, 3, 0, 2, 7, 2, 5, 5]


@pytest.fixture(autouse=True)
def served(monkeypatch):
    """Stands in for the network: the files that it has, by name."""
    files = {}

    def urlopen(request):
        if (name := request.full_url.rpartition("/")[2]) not in files:
            raise urllib.error.URLError("no route to host")
        response = io.BytesIO(files[name])
        response.url, response.length = request.full_url, len(files[name])
        return response

    monkeypatch.setattr(urllib.request, "urlopen", urlopen)
    return files


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("folder", ["", "raw", "FashionMNIST/raw", "fashion-mnist"])
def test_idx_files_are_found_and_only_scaled(tmp_path, folder, packed):
    write_idx(tmp_path / folder, packed=packed, first_labels=FASHION_LABELS)
    ((images, labels),) = FASHION_MNIST.load(tmp_path).test.batches(5)
    assert torch.equal(images, torch.tensor(pixels(8, 1, 28, 28, seed=8))[:5] / 255)
    assert labels.tolist() == [0, 1, 2, 3, 4]


def test_the_split_follows_the_seed_and_is_disjoint(tmp_path):
    def images(seed):
        random.seed(seed)
        data = MNIST.load(tmp_path)
        assert [data.source(p).steps(3) for p in ("train", "valid", "train_eval")] == [5, 2, 2]
        return [{bytes(image.numpy()) for image in s.inputs} for s in (data.train, data.valid)]

    write_idx(tmp_path)
    train, valid = images(1)
    assert (len(train), len(valid), len(train | valid)) == (16, 8, 24)
    assert images(1) == [train, valid] != images(2)


def test_one_data_set_never_stands_in_for_another(tmp_path):
    write_idx(tmp_path / "FashionMNIST" / "raw", first_labels=FASHION_LABELS)
    (tmp_path / "train_images").mkdir()
    (tmp_path / "train_labels.csv").touch()
    with pytest.raises(DataError, match="MNIST is not in"):
        MNIST.load(tmp_path)
    with pytest.raises(DataError, match="holds Fashion-MNIST, not MNIST"):
        MNIST.load(tmp_path / "FashionMNIST")
    write_idx(tmp_path / "small", side=8)
    with pytest.raises(DataError, match=r"its images are \(1, 8, 8\)"):
        MNIST.load(tmp_path / "small")
    write_idx(tmp_path / "letters", first_labels=[25])
    with pytest.raises(DataError, match="has the label 25"):
        MNIST.load(tmp_path / "letters")


@pytest.mark.parametrize(
    ("ours", "write", "split"),
    [
        (CIFAR10, write_cifar10, {"train": False}),
        (CIFAR100, write_cifar100, {"train": False}),
        (SVHN, write_svhn, {"split": "test"}),
    ],
    ids=["CIFAR-10", "CIFAR-100", "SVHN"],
)
def test_colour_images_are_read_as_torchvision_reads_them(
    tmp_path, monkeypatch, ours, write, split
):
    write(tmp_path)
    kind = getattr(torchvision.datasets, ours.torchvision_name)
    monkeypatch.setattr(kind, "_check_integrity", lambda _: True)
    monkeypatch.setattr(kind, "_load_meta", lambda _: None, raising=False)
    theirs = kind(tmp_path, transform=torchvision.transforms.ToTensor(), **split)
    expected, classes = torch.utils.data.default_collate(list(theirs))
    ((images, labels),) = ours.load(tmp_path).test.batches(4)
    torch.testing.assert_close(images, vision.normalize(expected, *ours.mean_and_std))
    assert torch.equal(labels, classes)


def test_cifar_is_read_from_its_archive(tmp_path):
    write_cifar10(tmp_path / "unpacked")
    with tarfile.open(tmp_path / "cifar-10-python.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "unpacked" / "cifar-10-batches-py", "cifar-10-batches-py")
    packed, unpacked = CIFAR10.read(tmp_path), CIFAR10.read(tmp_path / "unpacked")
    assert torch.equal(packed.train.images, unpacked.train.images)


def test_damaged_and_incomplete_files_are_named(tmp_path):
    write_cifar10(tmp_path)
    batch = tmp_path / "cifar-10-batches-py" / "data_batch_2"
    for content, cause in (batch.read_bytes()[:99], "damaged"), (pickle.dumps(os.getcwd), "asks"):
        batch.write_bytes(content)
        with pytest.raises(DataError, match=f"data_batch_2: .*{cause}"):
            CIFAR10.load(tmp_path)
    batch.unlink()
    with pytest.raises(DataError, match="has no data_batch_2"):
        CIFAR10.load(tmp_path)
    write_svhn(tmp_path, ["train"])
    with pytest.raises(DataError, match=r"has no test_32x32\.mat"):
        SVHN.load(tmp_path)


@pytest.mark.parametrize(
    ("images", "advice"),
    [
        (MNIST, r"train-images-idx3-ubyte.* in .*data.MNIST.raw,"),
        (CIFAR100, r"cifar-100-python\.tar\.gz in .*data,"),
        (SVHN, r"test_32x32\.mat in .*data,"),
    ],
)
def test_missing_data_says_where_to_put_it(tmp_path, images, advice):
    with pytest.raises(DataError, match=f"no route to host.* Put .*{advice}"):
        images.load(tmp_path / "data")
    assert not list(tmp_path.iterdir())


def test_a_network_that_hangs_is_given_up(tmp_path, monkeypatch):
    called, released = threading.Event(), threading.Event()

    def hang(_):
        called.set()
        released.wait()
        raise TimeoutError

    monkeypatch.setattr(urllib.request, "urlopen", hang)
    monkeypatch.setattr("cockpit.runners.problems.images.PATIENCE", 0.3)
    try:
        with pytest.raises(DataError, match=r"no data came for 0\.3 s.* Put "):
            CIFAR10.load(tmp_path)
        assert called.wait(60)
    finally:
        released.set()


def test_a_download_lands_in_torchvisions_layout_and_happens_once(tmp_path, monkeypatch, served):
    write_idx(tmp_path / "server", packed=True)
    served |= {file.name: file.read_bytes() for file in (tmp_path / "server").iterdir()}
    shutil.rmtree(tmp_path / "server")
    sums = [(name, hashlib.md5(content).hexdigest()) for name, content in served.items()]
    monkeypatch.setattr(torchvision.datasets.FashionMNIST, "resources", sums)
    (tmp_path / "FashionMNIST" / "raw").mkdir(parents=True)
    assert FASHION_MNIST.load(tmp_path).test.steps(1) == 8
    served.clear()
    assert FASHION_MNIST.load(tmp_path).test.steps(1) == 8
    assert len(torchvision.datasets.FashionMNIST(tmp_path)) == 24
    assert [path.name for path in tmp_path.iterdir()] == ["FashionMNIST"]


def test_augmentation_equals_torchvisions_image_by_image():
    torch.manual_seed(0)
    images, corners, flipped = torch.rand(9, 3, 8, 8), torch.randint(5, (9, 2)), torch.rand(9) < 0.5
    factors, order = 0.2 + 1.6 * torch.rand(9, 3), torch.rand(9, 3).argsort(1)
    found = jitter(crop(images, corners, flipped), factors, order)
    adjustments = vision.adjust_brightness, vision.adjust_contrast, vision.adjust_saturation
    for n, image in enumerate(images):
        image = vision.crop(vision.pad(image, [2]), *corners[n].tolist(), 8, 8)
        image = vision.horizontal_flip(image) if flipped[n] else image
        for kind in order[n]:
            image = adjustments[kind](image, factors[n, kind].item())
        torch.testing.assert_close(found[n], image)


@pytest.mark.parametrize(("flip", "share"), [(False, 0), (True, 0.5)])
def test_each_image_has_draws_of_its_own(flip, share):
    torch.manual_seed(0)
    bright_left = torch.zeros(400, 3, 32, 32).index_fill(3, torch.arange(16), 0.5)
    images = augment(bright_left, flip)
    mirrored = images[:, 0, 16, 24] > images[:, 0, 16, 8]
    assert mirrored.float().mean().item() == pytest.approx(share, abs=0.1 * flip)
    assert len(images.sum((1, 2, 3)).unique()) > 390
