"""Small files in the formats that the real data sets are published in."""

import gzip
import pickle
import struct

import numpy as np
from scipy.io import savemat

# 83 distinct characters, as in War and Peace.
ALPHABET = "\n" + "".join(map(chr, range(32, 114)))


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def write_idx(folder, train=24, test=8, packed=False, first_labels=(), side=28):
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in ("train", train), ("t10k", test):
        labels = (np.arange(count) % 10).astype(np.uint8)
        if split == "train":
            labels[: len(first_labels)] = first_labels
        images = pixels(count, side, side, seed=count)
        for name, array in ("images-idx3", images), ("labels-idx1", labels):
            content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            content += array.tobytes()
            file = folder / f"{split}-{name}-ubyte{'.gz' if packed else ''}"
            file.write_bytes(gzip.compress(content) if packed else content)


def _write_batch(file, count, label_key, classes, seed):
    file.parent.mkdir(parents=True, exist_ok=True)
    labels = [(7 * n + seed) % classes for n in range(count)]
    batch = {"data": pixels(count, 3072, seed=seed), label_key: labels}
    file.write_bytes(pickle.dumps(batch, protocol=2))


def write_cifar10(root):
    for seed, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        _write_batch(root / "cifar-10-batches-py" / name, 4, "labels", 10, seed)


def write_cifar100(root):
    for name, count in ("train", 16), ("test", 4):
        _write_batch(root / "cifar-100-python" / name, count, "fine_labels", 100, count)


def write_svhn(root, splits=("train", "test")):
    root.mkdir(parents=True, exist_ok=True)
    for split in splits:
        count = 16 if split == "train" else 4
        labels = (10 - np.arange(count) % 10).astype(np.uint8)[:, None]
        savemat(root / f"{split}_32x32.mat", {"X": pixels(32, 32, 3, count), "y": labels})


def write_text(file, length=1300):
    file.parent.mkdir(parents=True, exist_ok=True)
    rest = np.random.default_rng(0).choice(list(ALPHABET), length - len(ALPHABET))
    file.write_bytes((ALPHABET + "".join(rest)).encode())


def write_all(root):
    write_idx(root / "MNIST" / "raw")
    write_idx(root / "FashionMNIST" / "raw", packed=True)
    write_cifar10(root)
    write_cifar100(root)
    write_svhn(root)
    write_text(root / "tolstoi" / "input.txt")
    write_text(root / "text" / "input.txt")
