"""The advice on the batch size, from the gradient's noise scale (McCandlish et al., 2018).

Far below the noise scale, a batch of twice the size does the work of two steps. Far above it, half
the batch does the same work. In between it is a trade of steps for examples, which no log decides.
"""

import math

import numpy as np

from cockpit.advice.answer import Advice, times, unknown
from cockpit.diagnosis.pace import within
from cockpit.diagnosis.run import Run
from cockpit.log.values import is_numbers
from cockpit.text import number

_FEWEST_MEASUREMENTS = 2
# In batches: of the noise scale's lower bound, and of its estimate.
_FAR_BELOW, _FAR_ABOVE = 1.5, 0.25


def advise_batch(run: Run, rate: Advice) -> Advice:
    # The noise scale follows the rate: a run that is slow, or oscillates, has a large gradient.
    if rate["verdict"] == "unknown":
        return unknown(f"It can be judged only at a learning rate that is right. {rate['why']}")
    if rate["verdict"] != "keep":
        return unknown("It can be judged only at a learning rate that is right. Change that first.")
    if (batch := _examples_per_step(run)) is None:
        return unknown("The log does not say what the batch size is.")
    steps, scales = within(run, run.series("noise_scale"))
    notes = (run.log.notes.get(int(step), {}).get("noise_scale", {}) for step in steps)
    intervals = [note.get("interval") for note in notes]
    lows = [interval[0] for interval in intervals if is_numbers(interval) and interval]
    if len(lows) < _FEWEST_MEASUREMENTS:
        return unknown("The noise scale was measured too rarely in the later part of the run.")
    low, scale = float(np.median(lows)), float(np.median(scales))
    size = f"about {number(scale)}" if math.isfinite(scale) else f"at least {number(low)}"
    seen = f"A step takes {batch:,} examples, and the noise scale is {size}."
    if low >= _FAR_BELOW * batch:
        return times(
            2,
            f"{seen} Twice the batch should come near this loss in half the steps, with up to "
            "twice the rate. That saves time if the device has room.",
        )
    if scale <= _FAR_ABOVE * batch:
        return times(0.5, f"{seen} Half the batch should come near this loss in as many steps.")
    return unknown(
        f"{seen} That shows neither that a larger batch would halve the steps, nor that a smaller "
        "one would do as well."
    )


def _examples_per_step(run: Run) -> int | None:
    """Over all micro-batches and ranks, as the noise scale counts them."""
    settings = run.log.settings
    factors = [settings.get("batch_size"), *(settings.get(k, 1) for k in ("accumulation", "ranks"))]
    counts = [factor for factor in factors if type(factor) is int and 0 < factor < 2**31]
    return math.prod(counts) if len(counts) == len(factors) else None
