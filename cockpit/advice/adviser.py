"""From a log to the advice on each setting."""

import os
from copy import copy

import numpy as np

from cockpit.advice.answer import Advice, times, unknown
from cockpit.diagnosis import diagnose
from cockpit.diagnosis.progress import PLATEAU, is_warming_up, progress
from cockpit.diagnosis.run import Run, median
from cockpit.diagnosis.verdict import opened_log
from cockpit.log import Log


def advise(log: Log | str | os.PathLike[str]) -> dict[str, Advice]:
    """Say whether the next run of the same length should have another learning rate or batch size.

    Args:
        log: A `Log`, such as a Cockpit's `history`, or the path of one.

    Returns:
        An `Advice` under "learning_rate", and one under "batch_size".

    Raises:
        LogError: The log cannot be read.
    """
    run = Run(copy(opened_log(log, "advise")))  # Training may add to it in another thread.
    with np.errstate(all="ignore"):
        return {
            "learning_rate": _learning_rate(run),
            "batch_size": unknown("No sign of a wrong batch size has been checked against a grid."),
        }


def _learning_rate(run: Run) -> Advice:
    for finding in diagnose(run.log):
        if finding.code in ("lr_too_high", "lr_too_low"):
            return times(0.1 if finding.code == "lr_too_high" else 10, finding.message)
        if finding.severity != "info":
            return unknown(f"Mend {finding.code} first: it may explain the run.")
    if progress(run).span < PLATEAU or is_warming_up(run):
        return unknown("The run is too short, or still warming up.")
    if (alpha := median(run.series("alpha").values)) < -0.6:
        return times(10, f"Alpha is {alpha:.2f}: steps end well before the lowest point.")
    return unknown("Alpha does not show a rate that is too low, and says little of a high one.")
