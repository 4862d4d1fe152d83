"""The seeds of a setting as one line in a band."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cockpit.instruments.axis import LARGEST
from cockpit.instruments.marks import Array
from cockpit.instruments.series import thinned

Curve = tuple[Array, Array]


class Spread(NamedTuple):
    """The lowest, the median and the highest of several curves."""

    x: Array
    low: Array
    median: Array
    high: Array


def spread_of(curves: Sequence[Curve], log_steps: bool = False) -> Spread:
    """Curves need not share their x. Each counts from its first finite value to its last."""
    usable = [(x[kept], y[kept]) for x, y in curves if (kept := np.abs(y) <= LARGEST).any()]
    if not usable:
        return Spread(*np.empty((4, 0)))
    x = np.unique(np.concatenate([x[thinned(x, y, log_steps)] for x, y in usable]))
    table = np.array([np.interp(x, *curve, left=np.nan, right=np.nan) for curve in usable])
    return Spread(x, np.nanmin(table, 0), np.nanmedian(table, 0), np.nanmax(table, 0))
