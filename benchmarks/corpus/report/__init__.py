"""The half on which rates are reported. Set no threshold by it."""

from benchmarks.corpus.report.faulty import FAULTY
from benchmarks.corpus.report.healthy import HEALTHY

__all__ = ["FAULTY", "HEALTHY"]
