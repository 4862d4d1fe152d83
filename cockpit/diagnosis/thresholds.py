"""When a layer's gradient is exploding or vanishing, for diagnosis, dashboard, probes and drills.

Both verdicts need only the layers' norms at one step, so whoever holds those reaches the same.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

EXPLODING_NORM = 100.0
VANISHING_RATIO = 1e-3

# Beside a layer that explodes, a healthy one must not seem to vanish.
_LARGEST_REFERENCE = 10.0


def is_exploding(norms: ArrayLike) -> NDArray[np.bool_]:
    """Whether each norm is above the limit, or not finite."""
    return ~np.less_equal(norms, EXPLODING_NORM)


def is_vanishing(norms: ArrayLike) -> NDArray[np.bool_]:
    """Whether each layer along the last axis lies far below the largest."""
    return relative_norms(norms) < VANISHING_RATIO


def relative_norms(norms: ArrayLike) -> NDArray[np.float64]:
    """Each norm over the largest along the last axis, of which NaN is no part."""
    norms = np.asarray(norms, dtype=float)
    largest = np.fmax.reduce(norms, axis=-1, keepdims=True, initial=0)
    return norms / np.where(largest > 0, np.minimum(largest, _LARGEST_REFERENCE), 1)
