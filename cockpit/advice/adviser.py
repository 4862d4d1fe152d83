"""From a log to the advice on each setting."""

import os
from copy import copy

import numpy as np

from cockpit.advice.answer import Advice
from cockpit.advice.batch_size import advise_batch
from cockpit.advice.learning_rate import advise_rate
from cockpit.diagnosis import diagnose
from cockpit.diagnosis.run import Run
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
        rate = advise_rate(run, diagnose(run.log))
        return {"learning_rate": rate, "batch_size": advise_batch(run, rate)}
