"""Carry per-sample gradients from a site down to the parameters that its weight is made of."""

import math
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from cockpit.capture.graph import RESHAPES, Edge, Node, inputs_of, operand, pull, walk
from cockpit.engines.blocks import CHUNK, Block, Computed
from cockpit.engines.layers.rules import lookup
from cockpit.vectors import wide

TRANSPOSE, EMBEDDING = "TBackward0", "EmbeddingBackward0"
# Their backward formulas need sizes only, so they still work after the user's backward pass.
_STATELESS = (
    *("Slice", "Select", "Split", "Unbind", "Transpose", "Permute", "Expand", "Repeat"),
    *("Cat", "Stack", "AddBackward", "SubBackward", "Neg"),
)

Position = Callable[[Edge], int | None]


def only_rearranges(node: Node) -> bool:
    return node.name() in RESHAPES or node.name() == TRANSPOSE


def survives_backward(edge: Edge) -> bool:
    """Whether `to_parameters` can serve this weight from the user's own graph."""
    while only_rearranges(edge.node) or edge.node.name() == EMBEDDING:
        edge = operand(edge.node, 0)
    return all(
        not inputs_of(node) or only_rearranges(node) or node.name().startswith(_STATELESS)
        for node in walk([edge])
    )


def parameters_below(edge: Edge, position: Position) -> dict[int, Edge]:
    leaves = (Edge(node, 0) for node in walk([edge]) if not inputs_of(node))
    return {at: leaf for leaf in leaves if (at := position(leaf)) is not None}


def to_parameters(edge: Edge, block: Block, position: Position) -> Iterator[tuple[int, Block]]:
    while True:
        node = edge.node
        if node.name() == TRANSPOSE and len(edge.shape) == 2:
            block = block.transposed(edge.shape)
        elif node.name() == EMBEDDING:
            # Position embeddings: every sample looks up the same rows.
            ids = node._saved_indices.flatten().clone().expand(block.count, -1)
            block = lookup(node, ids, block.rows(slice(None)).view(*ids.shape, -1))
        elif not only_rearranges(node):
            break
        edge = operand(node, 0)
    for at, leaf in parameters_below(edge, position).items():
        yield at, block if leaf == edge else _pulled(edge, leaf, block)


def _pulled(edge: Edge, leaf: Edge, block: Block) -> Block:
    def of_sample(gradient: Tensor) -> Tensor:
        found = pull([(edge, gradient.view(edge.shape).to(edge.dtype))], {leaf})
        return found[leaf] if found else leaf.filled(0)

    if block.size < block.count and block.size * math.prod(leaf.shape) <= CHUNK:
        # Fewer passes than samples give the whole Jacobian.
        units = torch.eye(block.size, device=edge.filled(0).device)
        jacobian = cache(lambda: wide(torch.stack([of_sample(unit).flatten() for unit in units])))
        return Computed(
            block.count, math.prod(leaf.shape), lambda w: block.rows(w).to(jacobian()) @ jacobian()
        )

    def rows(which: slice) -> Tensor:
        samples = range(block.count)[which]
        if block.size <= math.prod(leaf.shape):
            return torch.stack([of_sample(gradient) for gradient in block.rows(which)])
        # A small factor of a large weight: form that weight's gradient for one sample at a time.
        return torch.stack([of_sample(block.rows(slice(n, n + 1))[0]) for n in samples])

    return Computed(block.count, math.prod(leaf.shape), rows)
