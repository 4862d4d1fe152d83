"""The half on which thresholds are set."""

from benchmarks.corpus.tune import faulty, healthy, invariants, lookalikes

FAULTY = [*faulty.FAULTY, *invariants.FAULTY]
HEALTHY = [*healthy.HEALTHY, *lookalikes.HEALTHY]

__all__ = ["FAULTY", "HEALTHY"]
