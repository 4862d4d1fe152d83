"""The rule for any other operation: its own backward formula, once per sample."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from cockpit.capture.graph import Node, call_node, operand
from cockpit.engines.blocks import Block, Computed
from cockpit.engines.layout import Layout


def by_masking(
    node: Node,
    weight: int,
    gradients: Sequence[Tensor | None],
    layouts: Mapping[int, Layout],
    batch_size: int,
) -> Block:
    """Calls the node later, so it needs a replay, whose graph is never freed."""
    edge = operand(node, weight)

    def of_sample(sample: int) -> Tensor:
        mask = torch.arange(batch_size) == sample
        masked = [
            layouts[slot].weigh(gradient, mask)
            if gradient is not None and slot in layouts
            else None
            for slot, gradient in enumerate(gradients)
        ]
        found = call_node(node, masked)[weight]
        return edge.filled(0) if found is None else found

    def rows(which: slice) -> Tensor:
        return torch.stack([of_sample(sample) for sample in range(batch_size)[which]])

    return Computed(batch_size, math.prod(edge.shape), rows)
