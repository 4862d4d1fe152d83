"""Backward passes that hold one weight's gradient at a time, for a model that fits on no rank."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.graph import (
    RESHAPES,
    Edge,
    Leaves,
    Node,
    edge_of,
    inputs_of,
    operands_of,
    pull,
    walk,
)
from cockpit.ranks import Sum

Digest = Callable[[Tensor], Tensor]
_MOVES = ("TBackward", "Transpose", "Permute", "Slice", "Select", "Split")


def _nothing_like(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(()).expand(tensor.shape)


class _Hollow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return _nothing_like(tensor)

    @staticmethod
    def backward(ctx: Any, seed: Any) -> Any:
        return seed


def hollow(gradient: Tensor) -> Tensor:
    """With its graph, and without its values."""
    return _Hollow.apply(gradient)


@contextmanager
def digested(digest: Digest | None, weights: Mapping[int, Tensor]) -> Iterator[dict[int, Tensor]]:
    """Inside, each weight's gradient is let go as it arrives. Yields what was made of them."""
    found: dict[int, Tensor] = {}

    def keep(position: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or digest is None:
            return None
        found[position] = digest(gradient.to_dense())
        return None if gradient.is_sparse else _nothing_like(gradient)

    with ExitStack() as stack:
        for position, weight in weights.items() if digest else ():
            stack.enter_context(weight.register_hook(partial(keep, position)))
        yield found


@contextmanager
def added_at_once(
    total: Sum, leaves: Leaves, loss: Tensor, gradients: Sequence[Tensor]
) -> Iterator[None]:
    """In a pass from the gradients of the loss, what is bound for a weight goes to `total`.

    A weight is reached twice, far apart. Autograd would keep the first part until the second.
    """
    ends: dict[Node, tuple[int, Edge]] = {}
    for node in walk([edge_of(loss)]):
        below, name = inputs_of(node), node.name()
        if (position := leaves.position(Edge(node, 0))) is not None:
            ends[node] = position, Edge(node, 0)
        elif (name in RESHAPES or name.startswith(_MOVES)) and below[0].node in ends:
            ends[node] = ends[below[0].node]

    def add(edges: dict[int, Edge], results: Any, _seeds: Any) -> tuple[Any, ...]:
        for index, edge in edges.items():
            if results[index] is not None:
                position, leaf = ends[edge.node]
                total[position].add_(pull([(edge, results[index])], {leaf})[leaf])
        return tuple(None if index in edges else result for index, result in enumerate(results))

    with ExitStack() as stack:
        for node in walk(map(edge_of, gradients), lambda edge: edge.node in ends):
            if edges := {i: edge for i, edge in operands_of(node).items() if edge.node in ends}:
                stack.enter_context(node.register_hook(partial(add, edges)))
        yield
