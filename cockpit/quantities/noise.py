"""How noisy the gradient is: the three gradient tests, and what else the samples' spread gives."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cockpit.arguments import whole_number
from cockpit.engines.needs import Projections, SampleIds, SecondMoment, SquaredNorms, squares_vanish
from cockpit.errors import Skip
from cockpit.quantities.base import Quantity, Step
from cockpit.quantities.signal_filter import Batch, Belief, Estimate, Shape, observe
from cockpit.schedules import Schedule
from cockpit.vectors import Vector


def squared_length(step: Step) -> float:
    """‖g‖², for a formula that divides by it."""
    if step.grad.squared_norm == 0:
        raise Skip("the gradient is zero")
    return step.grad.squared_norm


def _standard_error(step: Step, spread: Tensor) -> float:
    b = step.require_spread()
    return math.sqrt(max(float(spread.sum()), 0) / (b * (b - 1)))


class NormTest(Quantity):
    """Radius of the gradient's noise ball: √[(Σ‖gₙ‖²/‖g‖² − B) / (B(B−1))] (Byrd et al., 2012)."""

    key = "norm_test"
    works_on_shards = True
    needs = (SquaredNorms,)

    def compute(self, step: Step) -> float:
        return _standard_error(step, step[SquaredNorms] / squared_length(step) - 1)


class InnerTest(Quantity):
    """Noise along the gradient: √[(Σ(gₙ·g)²/‖g‖⁴ − B) / (B(B−1))] (Bollapragada et al., 2017)."""

    key = "inner_product_test"
    works_on_shards = True
    needs = (Projections,)

    def compute(self, step: Step) -> float:
        # The projections average to 1, so this is the same sum without the cancellation.
        return _standard_error(step, (step[Projections] / squared_length(step) - 1).square())


class OrthoTest(Quantity):
    """Noise across the gradient: √[Σ(‖gₙ‖²/‖g‖² − (gₙ·g)²/‖g‖⁴) / (B(B−1))]."""

    key = "orthogonality_test"
    works_on_shards = True
    needs = (SquaredNorms, Projections)

    def compute(self, step: Step) -> float:
        along = (step[Projections] / squared_length(step)).square()
        return _standard_error(step, step[SquaredNorms] / squared_length(step) - along)


class _SignalToNoise(Quantity):
    """Args:
    epsilon: Added to each variance. By default it is 1e-5 times the tensor's mean of m, since
        an absolute one swamps small gradients.
    """

    works_on_shards = True
    needs = (SecondMoment,)

    def __init__(
        self, schedule: Schedule | int | None = None, *, epsilon: float | None = None
    ) -> None:
        super().__init__(schedule)
        if epsilon is not None and not epsilon >= 0:
            raise ValueError(f"epsilon must not be negative, got {epsilon}")
        self.epsilon = epsilon

    def _mean_ratio(self, step: Step, correction: float) -> float:
        """The mean of gⱼ² / (correction · (mⱼ − gⱼ²) + ε)."""
        gradient, moment = step.grad, step[SecondMoment]
        for name, g, square in zip(
            step.names, gradient.outline, gradient.squared_norms, strict=True
        ):
            # A ratio counts as much in a layer whose gradient has vanished as in any other.
            if self.epsilon is None and squares_vanish(square, Vector([g]), step.batch_size):
                raise Skip(f"the squared gradient of {name} is too small for its dtype")
        sums, totals = [], moment.summed(m.sum() for m in moment)
        for g, m, total, whole in zip(gradient, moment, totals, moment.outline, strict=True):
            signal = g.square()
            epsilon = 1e-5 * total / max(whole.numel(), 1) if self.epsilon is None else self.epsilon
            noise = (m - signal).clamp_(min=0).mul_(correction).add_(epsilon)
            sums.append(torch.where(signal == 0, 0, signal / noise).sum())
        return sum(gradient.summed(sums)) / gradient.size


class MeanGSNR(_SignalToNoise):
    """The gradient's signal-to-noise ratio: the mean of gⱼ² / (mⱼ − gⱼ² + ε) (Liu et al., 2020)."""

    key = "mean_gsnr"

    def compute(self, step: Step) -> float:
        step.require_spread()
        return self._mean_ratio(step, 1)


class EarlyStopping(_SignalToNoise):
    """1 − B · mean of gⱼ² / (B/(B−1) · (mⱼ − gⱼ²) + ε). Above 0, noise alone could explain the
    gradient (Mahsereci et al., 2017)."""

    key = "early_stopping"

    def compute(self, step: Step) -> float:
        b = step.require_spread()
        return 1 - b * self._mean_ratio(step, b / (b - 1))


class CABS(Quantity):
    """A batch size for plain SGD: lr · Σ(m − g²) / L (Balles et al., 2017)."""

    key = "cabs"
    works_on_shards = True
    needs = (SecondMoment,)

    def compute(self, step: Step) -> float:
        step.require_spread()
        if step.loss <= 0:
            raise Skip("it divides by the loss, which must be positive")
        rates = [float(group["lr"]) for group, _ in step.optimizer_settings()]
        moments = step.weights.summed(m.sum() for m in step[SecondMoment])
        triples = zip(rates, moments, step.grad.squared_norms, strict=True)
        return sum(rate * max(m - square, 0) for rate, m, square in triples) / step.loss


class NoiseScale(Quantity):
    """tr Σ / ‖G‖², the batch size at which noise and signal are equal (McCandlish et al., 2018).

    It pools recent steps, and its note has an `interval` for the true value at this step. The value
    and the upper end are infinite where the gradient cannot be told from zero.

    Args:
        smoothing: The weight that the past keeps while the run grows by a tenth of its steps. With
            0, each step stands alone.
    """

    key = "noise_scale"
    works_on_shards = True
    needs = (SquaredNorms, Projections)

    def __init__(self, schedule: Schedule | int | None = None, *, smoothing: float = 0.9) -> None:
        super().__init__(schedule)
        if not 0 <= smoothing < 1:
            raise ValueError(f"smoothing must be at least 0 and below 1, got {smoothing}")
        self.smoothing = smoothing
        self._belief: Belief | None = None

    def compute(self, step: Step) -> float:
        step.require_spread()
        norms, projections = step[SquaredNorms].numpy(), step[Projections].numpy()
        batch = Batch.of(norms, projections, step.grad.squared_norm)
        if batch is not None:
            self._belief, found = observe(self._belief, batch, step.number, self.smoothing)
        elif step.grad.squared_norm > 0:
            found = Estimate(0.0, 0.0, 0.0)
        else:
            raise Skip("the gradient is zero")
        step.note("estimate", interval=(found.low, found.high))
        return found.value

    def state_dict(self) -> dict[str, Any]:
        if self._belief is None:
            return {}
        chances, shape, size, step = self._belief
        return {"chances": chances.tolist(), "shape": list(shape), "size": size, "step": step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The two sums of release 0.1.0 have no age and no error, so pooling starts anew.
        self._belief = None
        if "chances" in state:
            chances, shape = np.array(state["chances"]), Shape(*state["shape"])
            self._belief = Belief(chances, shape, state["size"], state["step"])


class SampleInfluence(Quantity):
    """The rows with the largest ‖gₙ‖, which are often mislabelled.

    With `info={"sample_ids": ...}` their ids are logged too.
    """

    key = "top_samples"
    works_on_shards = True
    needs = (SquaredNorms, SampleIds)

    def __init__(self, schedule: Schedule | int | None = None, *, count: int = 5) -> None:
        super().__init__(schedule)
        self.count = whole_number(count, "count", 1)

    def compute(self, step: Step) -> dict[str, Any]:
        norms, ids = step[SquaredNorms].sqrt(), step[SampleIds]
        rows = norms.argsort(descending=True, stable=True)[: self.count].tolist()
        found = {"rows": rows, "norms": norms[rows], "median_norm": norms.quantile(0.5)}
        return found if ids is None else {**found, "ids": [ids[row] for row in rows]}
