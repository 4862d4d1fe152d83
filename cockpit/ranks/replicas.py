"""Check that every rank holds the same weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from cockpit.ranks.team import Ranks
from cockpit.vectors import dot, floats, wide


def _real(parameter: Tensor) -> Tensor:
    values = parameter.detach()
    return wide(torch.view_as_real(values) if values.is_complex() else values)


def _fingerprints(parameters: Mapping[str, Tensor]) -> list[str]:
    sums = floats(_real(p).sum() for p in parameters.values())
    squares = floats(dot(values, values) for values in map(_real, parameters.values()))
    # As text, NaN equals NaN.
    return [repr(pair) for pair in zip(sums, squares, strict=True)]


def drifted(ranks: Ranks, parameters: Mapping[str, Tensor]) -> dict[str, float]:
    """Per parameter that differs, the largest difference. Only those are compared by element."""
    by_rank = ranks.gather("replicas", lambda: _fingerprints(parameters))
    found = {}
    for name, prints in zip(parameters, zip(*by_rank, strict=True), strict=True):
        if len(set(prints)) > 1:
            values = _real(parameters[name])
            highest, lowest_negated = values.clone(), -values
            ranks.total(name, [highest, lowest_negated], largest=True)
            found[name] = float((highest + lowest_negated).max())
    return {name: difference for name, difference in found.items() if difference != 0}
