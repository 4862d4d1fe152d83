"""The half on which thresholds are set."""

from benchmarks.corpus.tune.faulty import FAULTY
from benchmarks.corpus.tune.healthy import HEALTHY

__all__ = ["FAULTY", "HEALTHY"]
