"""Where on the local parabola the step landed."""

import math
from collections.abc import Sequence
from functools import cached_property

from cockpit.capture.step import CaptureNeeds
from cockpit.engines.answers import Need
from cockpit.engines.needs import Direction, Projections, SampleLosses
from cockpit.errors import Skip
from cockpit.quantities.base import Step, TwoStepQuantity
from cockpit.vectors import Vector

End = dict[str, float]


class Alpha(TwoStepQuantity):
    """−1 is no progress, 0 the minimum along the update, 1 the opposite wall.

    A parabola is fitted to the losses and slopes at both ends of the update, weighted with their
    inverse variances. With its minimum at τ* and the step's length t, α = t/τ* − 1
    (Schneider, Dangel and Hennig, 2021).
    """

    key = "alpha"
    works_on_shards = True
    needs = (SampleLosses,)

    @cached_property
    def wants(self) -> CaptureNeeds:
        return super().wants | Projections.wants

    def needs_along(self, update: Direction) -> Sequence[Need]:
        return (Projections(update),)

    def measure(self, step: Step, update: Direction) -> End:
        if not math.isfinite(update.vector.norm):
            raise Skip("the update is not finite")
        if update.vector.norm == 0:
            raise Skip("the parameters did not move", expected=True)
        step.require_spread()
        if not step.covers_model:
            step.note("partial")  # the untracked parameters move the loss too
        # Slopes along u itself, so that the step runs from τ = 0 to 1.
        slopes, losses = step[Projections(update)], step[SampleLosses]
        end = {"slope": float(slopes.mean()), "slope_variance": float(slopes.var())}
        if losses is None:
            step.note("estimate")
            return end
        return {**end, "loss": step.loss, "loss_variance": float(losses.var())}

    def combine(self, start: End, end: End, update: Vector) -> float:
        first, last = start["slope"], end["slope"]
        if "loss" in start and "loss" in end:
            # A parabola rises by the mean of its end slopes. Least squares spreads the misfit
            # over the four observations in proportion to their variances, zero ones included.
            misfit = end["loss"] - start["loss"] - (first + last) / 2
            variance = sum(e["loss_variance"] + e["slope_variance"] / 4 for e in (start, end))
            if variance > 0:
                first += misfit * start["slope_variance"] / (2 * variance)
                last += misfit * end["slope_variance"] / (2 * variance)
        if last <= first:
            return -1.0
        if first == 0:
            raise Skip("the loss has no slope along the update", expected=True)
        return -last / first
