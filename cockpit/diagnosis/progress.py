"""How far training has come: from its start, and from a constant guess."""

import math
from typing import NamedTuple

import numpy as np

from cockpit.diagnosis.run import Run, median

_ROWS_COMPARED = 128


class Progress(NamedTuple):
    """What is not known is NaN.

    Attributes:
        span: The number of steps that the losses cover.
        first: The first loss.
        start: The typical loss of the first steps.
        late: That of the last quarter.
        to_baseline: The late loss over that of a constant guess.
        falling: The loss fell between the last two quarters, by more than its noise.
    """

    span: float
    first: float
    start: float
    late: float
    to_baseline: float
    falling: bool

    @property
    def remaining(self) -> float:
        """The share of the loss that is left."""
        return self.late / self.start if self.start > 0 else math.nan

    def is_stalled(self, share: float) -> bool:
        """Whether the model does no better than `share` of a constant guess, or of its start."""
        return (self.remaining if math.isnan(self.to_baseline) else self.to_baseline) >= share


def progress(run: Run) -> Progress:
    steps, values = run.losses
    if not len(steps):
        return Progress(0, *[math.nan] * 4, False)
    span = steps[-1] - steps[0] + 1
    third, fourth = (
        run.losses.between(*(steps[0] + span * q for q in (a, a + 0.25))) for a in (0.5, 0.75)
    )
    falling = False
    if min(len(third), len(fourth)) >= 3:
        noise = math.sqrt(third.var(ddof=1) / len(third) + fourth.var(ddof=1) / len(fourth))
        falling = bool(third.mean() - fourth.mean() > max(3 * noise, 0.002 * abs(third.mean())))
    start = median(values[: int(np.clip(len(values) // 8, 1, 9))])
    late = median(fourth if len(fourth) else values[-1:])
    return Progress(float(span), float(values[0]), start, late, _to_baseline(run), falling)


def _to_baseline(run: Run) -> float:
    """On the last three looks, and on more where the batches are small."""
    loss = baseline = rows = 0.0
    for looks, (_, fit) in enumerate(reversed(run.before_nan("fit"))):
        if looks >= 3 and rows >= _ROWS_COMPARED:
            break
        loss += fit["loss"] * float(fit["rows"])
        baseline += fit["baseline"] * float(fit["rows"])
        rows += fit["rows"]
    return loss / baseline if baseline > 0 and loss >= 0 else math.nan


def is_warming_up(run: Run) -> bool:
    """Whether the learning rate has been rising up to the last step."""
    rates = run.rates.values
    return len(rates) > 1 and bool(rates[-1] >= rates.max() > 1.1 * rates[len(rates) // 2 - 1])
