"""A small data set in the IDX format."""

import gzip
import struct

import numpy as np

TRAIN_IMAGES, TRAIN_LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
TEST_IMAGES, TEST_LABELS = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"

_random = np.random.default_rng(0)
ARRAYS = {
    TRAIN_IMAGES: _random.integers(256, size=(24, 8, 12)),
    TRAIN_LABELS: np.arange(24) % 3,
    TEST_IMAGES: _random.integers(256, size=(5, 8, 12)),
    TEST_LABELS: np.arange(5) % 3,
}


def encode(array, kind=0x08):
    header = struct.pack(f">HBB{array.ndim}I", 0, kind, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_folder(folder, spell=str, packed=False):
    for name, array in ARRAYS.items():
        path = folder / spell(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(encode(array)) if packed else encode(array))
    return folder
