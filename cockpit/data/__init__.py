"""Small image data sets for the demo and the examples."""

from cockpit.data.idx import load_idx_folder, load_mnist
from cockpit.data.splits import DataError, Split, Splits, load_digits

__all__ = ["DataError", "Split", "Splits", "load_digits", "load_idx_folder", "load_mnist"]
