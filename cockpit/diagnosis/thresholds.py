"""When a layer's gradient is exploding or vanishing, for diagnosis, dashboard, probes and drills.

A gradient grows with its loss, so norms count in units of `scale`: the size of a healthy gradient
of that loss. Where nothing tells it, it is 1, as for a mean cross-entropy.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Healthy networks reach these: a GPT's first LayerNorm starts at 2e-4 of its largest layer. So they
# hold only where the fault `is_suspected` on other grounds, and else are ten times as far out.
EXPLODING_FACTOR, VANISHING_RATIO = 10.0, 1e-3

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
