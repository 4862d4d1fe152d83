"""Quantities made of the Hessian's diagonal or trace."""

from cockpit.arguments import whole_number
from cockpit.engines.curvature import HessianDiagonal, HessianTrace
from cockpit.engines.needs import SecondMoment
from cockpit.quantities.base import Quantity
from cockpit.quantities.step import Step
from cockpit.schedules import Schedule
from cockpit.vectors import floats

_DAMPING = 1e-7


def _trace_need(probes: int | None) -> HessianTrace:
    return HessianTrace(None if probes is None else whole_number(probes, "probes", 2))


class HessTrace(Quantity):
    """tr H per tensor.

    Args:
        probes: How many Hutchinson probes to use where there is no diagonal.
    """

    key = "trace"

    def __init__(
        self, schedule: Schedule | int | None = None, *, probes: int | None = None
    ) -> None:
        super().__init__(schedule)
        self.needs = (_trace_need(probes),)

    def compute(self, step: Step) -> list[float]:
        return step[self.needs[0]]


class TICTrace(Quantity):
    """Takeuchi's information criterion from traces: Σ m / (tr H + 1e-7) (Thomas et al., 2020)."""

    key = "tic_trace"

    def __init__(
        self, schedule: Schedule | int | None = None, *, probes: int | None = None
    ) -> None:
        super().__init__(schedule)
        self.needs = (_trace_need(probes), SecondMoment)

    def compute(self, step: Step) -> float:
        trace = sum(step[self.needs[0]]) + _DAMPING
        value = step[SecondMoment].total() / trace
        if (stderr := step.accumulated_note.stderr) is not None:
            step.note(stderr=abs(value * stderr / trace))
        return value


class TICDiag(Quantity):
    """Takeuchi's information criterion from diagonals: Σⱼ mⱼ / (Hⱼⱼ + 1e-7).

    Args:
        fallback: What to log where there is no true diagonal.
    """

    key = "tic_diag"
    needs = (HessianDiagonal, SecondMoment)

    def __init__(
        self, schedule: Schedule | int | None = None, *, fallback: Quantity | None = None
    ) -> None:
        super().__init__(schedule)
        self.fallback = fallback

    def compute(self, step: Step) -> float:
        pairs = zip(step[HessianDiagonal], step[SecondMoment], strict=True)
        return sum(floats((m / (h + _DAMPING)).sum() for h, m in pairs))
