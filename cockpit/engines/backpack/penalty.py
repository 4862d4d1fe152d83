"""The Hessian's diagonal of the terms of a loss that depend on the weights alone.

Their code may be gone, and only their derivatives known. So they are not recognised but tested:
a Hessian is diagonal if it scales a random direction just as it scales a vector of ones.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cockpit.capture.graph import Edge, edge_of, pull, require_second_derivative, walk
from cockpit.capture.precision import sketch
from cockpit.capture.replay import Replay
from cockpit.engines.backpack.twin import Unsupported, UnsupportedBatch
from cockpit.vectors import floats, wide

# In units of the last place. The terms of ‖θ‖² that cancel leave this much behind.
_ROUNDING = 128


class Penalty(NamedTuple):
    """By position. The sketches are those of its gradient."""

    diagonal: dict[int, Tensor]
    sketches: dict[int, Tensor]


def has_samples(edge: Edge, again: Replay) -> bool:
    rows = {row.edge.node for row in again.rows}
    return not rows.isdisjoint(walk([edge]))


def penalty(terms: Sequence[tuple[Edge, float]], again: Replay, seed: int) -> Penalty:
    """Of the weighted sum of these scalars of a replay.

    Raises:
        Unsupported: If it does not treat each weight by itself.
    """
    if not terms:
        return Penalty({}, {})
    positions = {edge_of(again.weights[i]): i for i in again.active}
    with torch.enable_grad():
        pulled = pull([(edge, edge.filled(factor)) for edge, factor in terms], positions)
    gradient = {positions[edge]: part for edge, part in pulled.items()}
    require_second_derivative(walk(edge for edge, _ in terms))
    curved = {i: part for i, part in gradient.items() if part.requires_grad}
    sketches = {i: sketch(part.detach()) for i, part in gradient.items()}
    if not curved:
        return Penalty({}, sketches)

    def times(direction: dict[int, Tensor]) -> dict[int, Tensor]:
        found, _ = again.differentiate([*curved.values()], [*direction.values()], rows=False)
        return {i: wide(found[i] if i in found else torch.zeros_like(curved[i])) for i in curved}

    diagonal = times({i: torch.ones_like(part) for i, part in curved.items()})
    sizes = floats(part.abs().max() for part in diagonal.values())
    if not all(map(math.isfinite, sizes)):
        raise UnsupportedBatch("the penalty's second derivative is not finite")
    generator = torch.Generator().manual_seed(seed)
    direction = {
        i: torch.randn(g.shape, generator=generator, device="cpu").to(g) for i, g in curved.items()
    }
    errors = floats(
        (h - diagonal[i] * direction[i]).abs().max() for i, h in times(direction).items()
    )
    for part, size, error in zip(diagonal.values(), sizes, errors, strict=True):
        if not error <= _ROUNDING * torch.finfo(part.dtype).eps * size:
            raise Unsupported(
                "the penalty ties weights to each other, as a norm that is not squared does"
            )
    return Penalty(diagonal, sketches)
