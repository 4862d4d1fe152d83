"""When gradients explode or vanish, and when data is off scale or leaks.

A gradient grows with its loss, so norms count in units of `scale`: the size of a healthy gradient
of that loss. Where nothing tells it, it is 1, as for a mean cross-entropy.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Healthy networks reach these: a GPT's first LayerNorm starts at 2e-4 of its largest layer. So they
# hold only where the fault `is_suspected` on other grounds, and else are ten times as far out.
EXPLODING_FACTOR, VANISHING_RATIO = 10.0, 1e-3

# Attention logits beyond 1e3 to 1e4 come before a divergence (Wortsman et al., arXiv 2309.14322).
RISKY_LOGIT = 1e3

# Beside a layer that explodes, a healthy one must not seem to vanish.
_LARGEST_REFERENCE = 10.0


def scale_of_run(norms: ArrayLike) -> float:
    """The first whole gradient that is finite and not zero, of a table of steps by layers."""
    totals = np.hypot.reduce(np.where(np.isnan(norms), 0, norms), axis=-1, initial=0)
    return float(next((total for total in np.atleast_1d(totals) if 0 < total < np.inf), 1))


def scale_of_loss(loss: float) -> float:
    """At least 1, since a loss may be near zero, or cross it, while its gradient is not."""
    return abs(loss) if 1 < abs(loss) < np.inf else 1.0


def is_exploding(norms: ArrayLike, scale: float, is_suspected: bool = False) -> NDArray[np.bool_]:
    """Whether each norm is far above the scale, or not finite."""
    return ~np.less_equal(norms, EXPLODING_FACTOR * scale * (1 if is_suspected else 10))


def is_vanishing(norms: ArrayLike, scale: float, is_suspected: bool = False) -> NDArray[np.bool_]:
    """Whether each layer along the last axis lies far below the largest."""
    return relative_norms(norms, scale) < VANISHING_RATIO / (1 if is_suspected else 10)


def relative_norms(norms: ArrayLike, scale: float = 1.0) -> NDArray[np.float64]:
    """Each norm over the largest along the last axis, of which NaN is no part."""
    norms = np.asarray(norms, dtype=float)
    largest = np.fmax.reduce(norms, axis=-1, keepdims=True, initial=0)
    return norms / np.where(largest > 0, np.minimum(largest, _LARGEST_REFERENCE * scale), 1)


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
