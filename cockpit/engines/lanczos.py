"""Eigenvalues of a symmetric operator from its products, on the model's device."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal

from cockpit.errors import Skip
from cockpit.vectors import Vector

Operator = Callable[[Vector], Vector]
# The basis holds about this many values at most; then the iteration restarts.
_BASIS_VALUES = 2**27
_FEWEST_PRODUCTS, _MOST_PRODUCTS = 6, 300


class Ritz(NamedTuple):
    """The eigenvalues of the tridiagonal matrix so far, ascending, with its eigenvectors."""

    values: np.ndarray
    vectors: np.ndarray
    remainder: float  # the norm of what the next basis vector is made from


class Eigenpair(NamedTuple):
    value: float
    residual: float  # an eigenvalue lies within this distance
    vector: Vector


def lanczos(operator: Operator, basis: list[Vector], keep: int) -> Iterator[Ritz]:
    """One product per item, from the unit vector in `basis`, which keeps the last `keep` ones."""
    diagonal: list[float] = []
    beside: list[float] = []
    while True:
        following = operator(basis[-1])
        diagonal.append(following.dot(basis[-1]))
        for earlier in reversed(basis):
            overlap = following.dot(earlier)
            for part, along in zip(following, earlier, strict=True):
                part.sub_(along, alpha=overlap)
        remainder = Vector(following).norm
        if not math.isfinite(remainder):
            raise Skip("a Hessian product is not finite")
        values, vectors = eigh_tridiagonal(np.array(diagonal), np.array(beside))
        rounding = 50 * torch.finfo(following[0].dtype).eps * np.abs(values).max()
        exhausted = remainder <= rounding or len(diagonal) == following.size
        yield Ritz(values, vectors, remainder)
        if exhausted:
            return
        beside.append(remainder)
        basis.append(following.scaled(1 / remainder))
        del basis[:-keep]


def basis_limit(like: Vector) -> int:
    return max(6, min(60, _BASIS_VALUES // like.size))


def top_eigenpair(operator: Operator, start: Vector, tolerance: float) -> Eigenpair:
    """The algebraically largest eigenvalue, until its residual is within the tolerance."""
    limit, products = basis_limit(start), 0
    while True:
        basis = [start.scaled(1 / start.norm)]
        for ritz in lanczos(operator, basis, limit):
            products += 1
            value = float(ritz.values[-1])
            residual = abs(ritz.remainder * float(ritz.vectors[-1, -1]))
            # A few products first: the start may be close to an eigenvector that is not the top.
            converged = residual <= tolerance * abs(value) and products >= _FEWEST_PRODUCTS
            if converged or len(basis) == limit:
                break
        else:
            converged = True
        start = start.zeros()
        for coefficient, vector in zip(ritz.vectors[:, -1], basis, strict=True):
            for part, along in zip(start, vector, strict=True):
                part.add_(along, alpha=float(coefficient))
        if converged or products >= _MOST_PRODUCTS:
            return Eigenpair(value, residual, start)
