"""Several runs side by side: their instruments overlaid, and their final results in a table."""

from cockpit.comparison.comparisons import Comparison, compare, write_csv
from cockpit.comparison.run import Run
from cockpit.comparison.settings import Setting

__all__ = ["Comparison", "Run", "Setting", "compare", "write_csv"]
