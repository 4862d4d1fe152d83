"""The half on which rates are reported. Set no threshold by it."""

from benchmarks.corpus.report import faulty, healthy, invariants, lookalikes

FAULTY = [*faulty.FAULTY, *invariants.FAULTY]
HEALTHY = [*healthy.HEALTHY, *lookalikes.HEALTHY]

__all__ = ["FAULTY", "HEALTHY"]
