"""Eigenvalues of a symmetric operator from its products."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cockpit import limits
from cockpit.engines.hessian import Rounds
from cockpit.errors import Skip
from cockpit.ranks import Ranks
from cockpit.vectors import Vector, wide

Operator = Callable[[Vector], Vector]
# The basis holds about this many values at most; then the iteration restarts.
_BASIS_VALUES = 2**27
SHORTEST_BASIS, _LONGEST_BASIS = 6, 60
_FEWEST_PRODUCTS, _MOST_PRODUCTS = 6, 300
# The value's own error is about the square of this relative residual.
_ROUGH_RESIDUAL = 0.2


class Ritz(NamedTuple):
    """The eigenvalues of the tridiagonal matrix so far, ascending, with its eigenvectors."""

    values: list[float]
    vectors: Tensor
    remainder: float  # the norm of what the next basis vector is made from


class Eigenpair(NamedTuple):
    value: float
    residual: float  # an eigenvalue lies within this distance
    vector: Vector


class Lanczos:
    """Its basis is flat, since a model has many small tensors.

    Args:
        like: Any vector that the operator takes.
    """

    def __init__(self, operator: Operator, like: Vector, ranks: Ranks) -> None:
        self._operator, self._like, self._ranks = operator, like, ranks
        values = min(_BASIS_VALUES, limits.current().room / 16)
        length = max(
            SHORTEST_BASIS, min(_LONGEST_BASIS, int(values // max(sum(map(torch.numel, like)), 1)))
        )
        self._longest = ranks.merge("basis", length, min)
        self._basis: list[Tensor] = []

    def rounds(self, start: Vector) -> Iterator[Ritz]:
        """One product for each item."""
        self._basis = basis = [self._flat(start).div_(start.norm)]
        del start
        dot = self._like.flat_dot
        diagonal: list[float] = []
        beside: list[float] = []
        while True:
            following = self._flat(self._operator(self._split(basis[-1])))
            diagonal.append(float(dot(following, basis[-1])))
            for earlier in reversed(basis):
                following.sub_(earlier, alpha=float(dot(following, earlier)))
            remainder = float(dot(following, following)) ** 0.5
            if not math.isfinite(remainder):
                raise Skip("a Hessian product is not finite")
            main, lower = (
                torch.tensor(x, dtype=torch.float64, device="cpu") for x in (diagonal, beside)
            )
            values, vectors = torch.linalg.eigh(main.diag() + lower.diag(-1))
            rounding = 50 * torch.finfo(following.dtype).eps * float(values.abs().max())
            yield Ritz(values.tolist(), vectors, remainder)
            if remainder <= rounding or len(diagonal) == self._like.size:
                return
            beside.append(remainder)
            basis.append(following.div_(remainder))
            del basis[: -self._longest]

    def top(self, start: Vector, tolerance: float) -> Eigenpair:
        """The algebraically largest eigenvalue, until its residual is within the tolerance."""
        rounds = Rounds(self._ranks)
        while True:
            for ritz in self.rounds(start):
                value = ritz.values[-1]
                residual = abs(ritz.remainder * float(ritz.vectors[-1, -1]))
                may_be_rough, is_late = rounds.next()
                allowed = max(tolerance, _ROUGH_RESIDUAL * may_be_rough) * abs(value)
                # A few products first: the start may be close to another eigenvector.
                is_done = rounds.count >= _FEWEST_PRODUCTS and residual <= allowed
                is_done |= is_late and rounds.count >= 3 and residual <= abs(value) / 2
                if is_done or len(self._basis) == self._longest:
                    break
            else:
                is_done = True
            found = torch.zeros_like(self._basis[0])
            for coefficient in ritz.vectors[:, -1].tolist():
                found.add_(self._basis.pop(0), alpha=coefficient)
            start = self._split(found)
            if is_done or rounds.count >= _MOST_PRODUCTS:
                return Eigenpair(value, residual, start)

    def _flat(self, vector: Vector) -> Tensor:
        return torch.cat([wide(part).reshape(-1).to(vector[0].device) for part in vector])

    def _split(self, flat: Tensor) -> Vector:
        parts = zip(flat.split([like.numel() for like in self._like]), self._like, strict=True)
        return self._like.like(part.view(like.shape).to(like.device) for part, like in parts)
