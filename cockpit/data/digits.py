"""The UCI handwritten digits, which ship with Cockpit. DIGITS.md credits their authors."""

import gzip
from importlib.resources import files

import numpy as np

from cockpit.data.splits import Splits, hold_out, make_splits


def load_digits() -> Splits:
    """1,797 images of 8 x 8 pixels: 1,249 to train on, 249 to validate and 299 to test."""
    packed = files("cockpit.data").joinpath("digits.csv.gz").read_bytes()
    table = np.loadtxt(gzip.decompress(packed).decode().splitlines(), np.uint8, delimiter=",")
    return make_splits(*hold_out(table[:, :-1].reshape(-1, 8, 8), table[:, -1]))
