"""Small image data sets for the demo and the examples."""

from cockpit.data.digits import load_digits
from cockpit.data.errors import DataError
from cockpit.data.idx_folder import load_idx_folder, load_mnist
from cockpit.data.splits import Split, Splits

__all__ = ["DataError", "Split", "Splits", "load_digits", "load_idx_folder", "load_mnist"]
