"""Quantities of the Hessian: its trace, its eigenvalues, and its sharpness along the gradient."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW

from cockpit import limits
from cockpit.arguments import whole_number
from cockpit.capture.parameters import local_part
from cockpit.engines.curvature import (
    HessianDiagonal,
    HessianProducts,
    HessianTrace,
    random_signs,
)
from cockpit.engines.lanczos import Lanczos, Operator
from cockpit.engines.needs import SecondMoment
from cockpit.errors import Skip
from cockpit.quantities.base import Quantity, Step
from cockpit.quantities.noise import squared_length
from cockpit.schedules import Schedule
from cockpit.vectors import wide

_DAMPING = 1e-7


class _FromTrace(Quantity):
    works_on_shards = True

    def __init__(
        self, schedule: Schedule | int | None = None, *, probes: int | None = None
    ) -> None:
        super().__init__(schedule)
        self._trace = HessianTrace(None if probes is None else whole_number(probes, "probes", 2))
        self.needs = tuple(self._trace if need is HessianTrace else need for need in self.needs)


class HessTrace(_FromTrace):
    """tr H per tensor.

    Args:
        probes: How many Hutchinson probes to use where there is no diagonal. By default, as many
            as bring the standard error to 5% of the trace, up to 64.
    """

    key = "trace"
    needs = (HessianTrace,)

    def compute(self, step: Step) -> list[float]:
        return step[self._trace]


class TICTrace(_FromTrace):
    """Takeuchi's information criterion from traces: Σ m / (tr H + 1e-7) (Thomas et al., 2020)."""

    key = "tic_trace"
    needs = (HessianTrace, SecondMoment)

    def compute(self, step: Step) -> float:
        trace = sum(step[self._trace]) + _DAMPING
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
    works_on_shards = True
    needs = (HessianDiagonal, SecondMoment)

    def __init__(
        self, schedule: Schedule | int | None = None, *, fallback: Quantity | None = None
    ) -> None:
        super().__init__(schedule)
        self.fallback = fallback

    def compute(self, step: Step) -> float:
        pairs = zip(step[HessianDiagonal], step[SecondMoment], strict=True)
        return sum(step.weights.summed((m / (h + _DAMPING)).sum() for h, m in pairs))


class _TopEigenvalue(Quantity):
    works_on_shards = True
    needs = (HessianProducts,)

    def __init__(self, schedule: Schedule | int | None = None, *, tolerance: float = 0.01) -> None:
        super().__init__(schedule)
        if not 0 < tolerance < 1:
            raise ValueError(f"tolerance must lie between 0 and 1, got {tolerance}")
        self.tolerance = tolerance
        self._eigenvector: Sequence[Tensor] = ()

    def _top(self, step: Step, operator: Operator) -> float:
        generator = step.generator(self.key)
        start = step.weights.part_of(
            torch.randn(w.shape, generator=generator, device="cpu").to(wide(w.new_zeros(())))
            for w in step.weights.outline
        )
        is_known = [part.shape for part in self._eigenvector] == [part.shape for part in start]
        if step.ranks.merge("eigenvector", is_known, min):
            # The noise lets another direction win, if it has overtaken the last one.
            earlier = (old.to(new) for old, new in zip(self._eigenvector, start, strict=True))
            start = start.plus(earlier, start.norm)
        self._eigenvector = ()  # after a failure, all ranks start afresh from one vector
        found = Lanczos(operator, step.weights, step.ranks).top(start, self.tolerance)
        fits = sum(part.nbytes for part in found.vector) <= limits.current().lasting
        self._eigenvector = found.vector if step.ranks.merge("fits", fits, min) else ()
        step.note("estimate", stderr=found.residual)
        return found.value

    def state_dict(self) -> dict[str, Any]:
        return {"eigenvector": list(self._eigenvector)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._eigenvector = state["eigenvector"]


class HessMaxEV(_TopEigenvalue):
    """The largest eigenvalue of H, by Lanczos. The note's `stderr` is the residual's norm.

    Args:
        tolerance: The relative error at which the iteration stops.
    """

    key = "max_ev"

    def compute(self, step: Step) -> float:
        return self._top(step, step[HessianProducts])


class Stability(_TopEigenvalue):
    """The top eigenvalue over the largest that the optimizer tolerates (Cohen et al., 2022).

    For Adam it is that of P^-½ H P^-½, with the preconditioner of the step before.
    """

    key = "stability"

    def compute(self, step: Step) -> float:
        settings, owners = step.optimizer_settings(), step.optimizer_by_tensor()
        if not all(isinstance(owner, (SGD, Adam, AdamW)) for owner in owners):
            raise Skip("the limit is known for SGD, Adam and AdamW; track HessMaxEV instead")
        pairs = [(isinstance(o, SGD), *own) for o, own in zip(owners, settings, strict=True)]
        if (states := [state for is_sgd, _, state in pairs if not is_sgd]) and not any(states):
            raise Skip("Adam has no preconditioner before its first step", expected=True)
        shares: list[Any] = [
            _sgd_share(g) if is_sgd else _adam_share(g, s) for is_sgd, g, s in pairs
        ]
        roots, hessian = [share**0.5 for share in shares], step[HessianProducts]
        return self._top(step, lambda v: hessian(v.times(roots)).times(roots))


def _sgd_share(group: dict[str, Any]) -> float:
    """One over the limit."""
    rate, beta = float(group["lr"]), group["momentum"]
    gain = 1 + 2 * beta if group["nesterov"] else 1 - group["dampening"] * bool(beta)
    return rate * gain / (2 + 2 * beta)


def _adam_share(group: dict[str, Any], state: dict[str, Any]) -> Tensor | float:
    """One over the limit and over P, by element."""
    if not state:
        return 0.0  # it has had no gradient so far
    (beta1, beta2), t = map(float, group["betas"]), float(state["step"])
    second_moment = wide(local_part(state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]))
    preconditioner = (1 - beta1**t) * ((second_moment / (1 - beta2**t)).sqrt() + group["eps"])
    return float(group["lr"]) * (1 - beta1) / (2 + 2 * beta1) / preconditioner


class BatchSharpness(Quantity):
    """gᵀHg / ‖g‖², which settles near 2/lr under plain SGD (Andreyev and Beneventano, 2024)."""

    key = "batch_sharpness"
    works_on_shards = True
    needs = (HessianProducts,)

    def compute(self, step: Step) -> float:
        hessian, unit = step[HessianProducts], step.grad.scaled(squared_length(step) ** -0.5)
        return unit.dot(hessian(unit))


class HessSpectrum(Quantity):
    """The density of H's eigenvalues by stochastic Lanczos quadrature (Ghorbani et al., 2019).

    The weights sum to 1, and Σ wᵢ f(nodeᵢ) estimates the mean of f over the eigenvalues.

    Args:
        nodes: Lanczos steps per probe.
        probes: Random starting vectors.
    """

    key = "spectrum"
    works_on_shards = True
    needs = (HessianProducts,)

    def __init__(
        self, schedule: Schedule | int | None = None, *, nodes: int = 30, probes: int = 1
    ) -> None:
        super().__init__(schedule)
        self.nodes, self.probes = whole_number(nodes, "nodes", 1), whole_number(probes, "probes", 1)

    def compute(self, step: Step) -> dict[str, list[float]]:
        hessian, generator = step[HessianProducts], step.generator(self.key)
        pairs: list[tuple[float, float]] = []
        lanczos = Lanczos(hessian, step.weights, step.ranks)
        for _ in range(self.probes):
            *_, ritz = islice(lanczos.rounds(random_signs(step.weights, generator)), self.nodes)
            pairs += zip(ritz.values, (ritz.vectors[0] ** 2 / self.probes).tolist(), strict=True)
        step.note("estimate")
        nodes, weights = zip(*sorted(pairs), strict=True)
        return {"nodes": list(nodes), "weights": list(weights)}
