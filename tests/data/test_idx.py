import gzip
import struct

import numpy as np
import pytest

from cockpit.data import DataError, load_idx_folder
from cockpit.data.idx import read_idx
from tests.data.idx_samples import (
    ARRAYS,
    TEST_IMAGES,
    TEST_LABELS,
    TRAIN_IMAGES,
    TRAIN_LABELS,
    encode,
    write_folder,
)

SPELLINGS = {
    "original": str,
    "gz": "{}.gz".format,
    "dotted": lambda name: name.replace("-idx", ".idx"),
    "underscores": lambda name: name.replace("-", "_"),
    "capitals": lambda name: f"{name}.gz".upper(),
    "short": lambda name: name.partition("-idx")[0],
    "emnist": lambda name: f"emnist-digits-{name.replace('t10k', 'test')}",
    "torchvision": "FashionMNIST/raw/{}".format,
    "a folder each": lambda name: f"{name}/{name.replace('-idx', '.idx')}",
}
IMAGES = encode(ARRAYS[TRAIN_IMAGES])
PACKED = gzip.compress(IMAGES)
FAULTS = {
    "empty": (b"", "is cut off"),
    "cut in the header": (IMAGES[:10], "is cut off"),
    "cut in the values": (IMAGES[:-1], "is cut off"),
    "cut gzip": (PACKED[: len(PACKED) // 2], "is cut off"),
    "cut in the checksum": (PACKED[:-3], "is cut off"),
    "absurd shape": (struct.pack(">4I", 0x803, *[2**32 - 1] * 3), "is cut off"),
    "flipped byte": (PACKED[:200] + bytes([PACKED[200] ^ 1]) + PACKED[201:], "damaged gzip"),
    "web page": (b"<!DOCTYPE html><title>403</title>", "is not an IDX file"),
    "gzipped table": (gzip.compress(b"label,pixel\n1,0\n"), "is not an IDX file"),
    "labels": (encode(ARRAYS[TRAIN_LABELS]), "1-D array where a 3-D one belongs"),
    "floats": (encode(ARRAYS[TRAIN_IMAGES], kind=0x0D), "float32"),
    "no images": (encode(np.zeros((0, 8, 8))), "holds no values"),
    "too long": (IMAGES + b"\0", "more values than its shape"),
}


def refusal(folder):
    with pytest.raises(DataError) as caught:
        load_idx_folder(folder)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_file_is_read_row_by_row(tmp_path):
    path = tmp_path / "images"
    path.write_bytes(bytes.fromhex("00000803 00000001 00000002 00000003 010203 0405ff"))
    assert read_idx(path, 3).tolist() == [[[1, 2, 3], [4, 5, 255]]]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_usual_names_are_read_whatever_they_say_of_gzip(tmp_path, spelling, packed):
    data = load_idx_folder(write_folder(tmp_path, SPELLINGS[spelling], packed))
    assert [len(split) for split in data] == [20, 4, 5]
    assert data.test.labels.tolist() == [0, 1, 2, 0, 1]
    pixels = data.test.images[:, 0].numpy()
    restored = 255 * (pixels - pixels.min()) / np.ptp(pixels)
    expected = ARRAYS[TEST_IMAGES]
    assert restored == pytest.approx(255 * (expected - expected.min()) / np.ptp(expected), abs=1e-3)


def test_stray_files_and_gzipped_twins_are_passed_over(tmp_path):
    write_folder(tmp_path)
    for name in (f"._{TRAIN_IMAGES}", f"{TRAIN_IMAGES}.gz", f"{TEST_LABELS}.md5", "README"):
        (tmp_path / name).write_bytes(b"something else")
    assert len(load_idx_folder(str(tmp_path)).train) == 20


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_named_with_the_cause(tmp_path, fault):
    content, cause = FAULTS[fault]
    path = write_folder(tmp_path) / TRAIN_IMAGES
    path.write_bytes(content)
    message = refusal(tmp_path)
    assert message.startswith(f"{path}: ")
    assert cause in message.removeprefix(str(path))


def test_missing_files_are_named(tmp_path):
    assert refusal(tmp_path / "absent").endswith("absent: no such folder")
    assert all(name in refusal(tmp_path) for name in ARRAYS)
    (write_folder(tmp_path) / TEST_LABELS).unlink()
    assert refusal(tmp_path) == f"{tmp_path}: has no {TEST_LABELS} (plain or .gz)"
    assert "name the folder" in refusal(tmp_path / TRAIN_IMAGES)


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({TRAIN_LABELS: (23,)}, "23 labels for the 24 images"),
        ({TEST_IMAGES: (5, 4, 4)}, "training images are (8, 12), its test images (4, 4)"),
        ({TRAIN_IMAGES: (2, 8, 12), TRAIN_LABELS: (2,)}, "it takes 6 training images"),
    ],
)
def test_files_that_do_not_fit_together_are_refused(tmp_path, shapes, cause):
    write_folder(tmp_path)
    for name, shape in shapes.items():
        (tmp_path / name).write_bytes(encode(np.zeros(shape)))
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize("pattern", ["emnist-{}-{}", "{}/raw/{}"])
def test_two_data_sets_are_never_mixed(tmp_path, pattern):
    write_folder(tmp_path, lambda name: pattern.format("digits", name))
    write_folder(tmp_path, lambda name: pattern.format("letters", name))
    assert "several data sets" in refusal(tmp_path)
