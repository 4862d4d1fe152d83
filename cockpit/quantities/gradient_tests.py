"""How far the samples' gradients scatter around their mean, relative to its length."""

import math

from torch import Tensor

from cockpit.engines.needs import Projections, SquaredNorms
from cockpit.errors import Skip
from cockpit.quantities.base import Quantity
from cockpit.quantities.step import Step


def squared_length(step: Step) -> float:
    """‖g‖², for a formula that divides by it."""
    if step.grad.squared_norm == 0:
        raise Skip("the gradient is zero")
    return step.grad.squared_norm


def _relative(step: Step, values: Tensor) -> Tensor:
    return values / squared_length(step)


def _standard_error(step: Step, spread: Tensor) -> float:
    b = step.require_spread()
    return math.sqrt(max(float(spread.sum()), 0) / (b * (b - 1)))


class NormTest(Quantity):
    """Radius of the gradient's noise ball: √[(Σ‖gₙ‖²/‖g‖² − B) / (B(B−1))] (Byrd et al., 2012)."""

    key = "norm_test"
    needs = (SquaredNorms,)

    def compute(self, step: Step) -> float:
        return _standard_error(step, _relative(step, step[SquaredNorms]) - 1)


class InnerTest(Quantity):
    """Noise along the gradient: √[(Σ(gₙ·g)²/‖g‖⁴ − B) / (B(B−1))] (Bollapragada et al., 2017)."""

    key = "inner_product_test"
    needs = (Projections,)

    def compute(self, step: Step) -> float:
        # The projections average to 1, so this is the same sum without the cancellation.
        return _standard_error(step, (_relative(step, step[Projections]) - 1).square())


class OrthoTest(Quantity):
    """Noise across the gradient: √[Σ(‖gₙ‖²/‖g‖² − (gₙ·g)²/‖g‖⁴) / (B(B−1))]."""

    key = "orthogonality_test"
    needs = (SquaredNorms, Projections)

    def compute(self, step: Step) -> float:
        along = _relative(step, step[Projections]).square()
        return _standard_error(step, _relative(step, step[SquaredNorms]) - along)
