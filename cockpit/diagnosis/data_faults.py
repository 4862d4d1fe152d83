"""When data is off scale, and when it leaks. Diagnosis and preflight both judge by these."""

from typing import Any

# Pixels in 0..255 have a root mean square of 80 or more, and after two divisions at most 0.004.
_LARGE, _SMALL = 20.0, 0.01
# Of the held-out rows, beyond those that chance explains.
LEAKED_SHARE = 0.05
# With this much information in a row, two rows do not agree by chance, and few by nature.
_UNIQUE_BITS, _MOST_NATURAL = 48, 0.04


def off_scale(rms: float, std: float, low: float, high: float) -> str | None:
    """Whether a column, or a whole tensor, is far too "large" or too "small"."""
    if rms > _LARGE:
        return "large"
    # Sparse features have a small spread too, but their values are not small.
    return "small" if std < _SMALL and 0 < high - low < 10 * _SMALL else None


def leaked_share(overlap: dict[str, Any]) -> float:
    """The share of the held-out rows that training has, or 0 if that is no leak."""
    rows, distinct, shared = overlap["rows"], overlap["distinct"], overlap["shared"]
    pairs, trained = overlap["equal_pairs"], max(1, overlap["training_rows"])
    coverage = max(0.01, overlap["coverage"])
    is_rich = (overlap["bits"] or 0) >= _UNIQUE_BITS and distinct >= 0.6 * rows
    is_all = shared == distinct and (is_rich or distinct >= 4)
    # A part of the training data holds only a part of a leak, and a few rows say little then.
    if not distinct or (shared < (4 if coverage >= 0.5 else 8) and not is_all):
        return 0.0
    # How often rows agree within either set bounds how often they would across the two.
    agreement = (pairs + (not is_rich)) / max(1, rows * (rows - 1) / 2)
    natural = min(3 * agreement * trained, 2 * (overlap.get("repeated", 1) + 2 / trained))
    if is_rich or (pairs == 0 and rows >= 32 and shared >= 0.5 * distinct):
        natural = min(natural, _MOST_NATURAL * coverage)
    is_leak = shared / distinct >= natural + LEAKED_SHARE * coverage
    return min(1.0, shared / distinct / coverage) if is_leak else 0.0
