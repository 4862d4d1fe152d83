"""Embedding tables."""

import torch
from torch import Tensor

from cockpit.capture.graph import Node, operand, signed
from cockpit.engines.blocks import Block
from cockpit.engines.layers.registry import Site, register_rule
from cockpit.vectors import wide


def lookup(node: Node, ids: Tensor, gradients: Tensor) -> Block:
    """Ids (B, T) and their gradients (B, T, D): each sample adds to the rows that it looked up."""
    if node._saved_scale_grad_by_freq:
        raise NotImplementedError
    words, width = operand(node, 0).shape
    ids = ids.long()
    gradients = wide(gradients) * (ids != signed(node._saved_padding_idx))[..., None]

    def rows(which: slice) -> Tensor:
        own = ids[which]
        offsets = words * torch.arange(len(own), device=own.device)[:, None]
        table = gradients.new_zeros(len(own) * words, width)
        return table.index_add_(0, (own + offsets).flatten(), gradients[which].flatten(0, 1))

    def project(direction: Tensor) -> Tensor:
        return (direction.view(words, width)[ids] * gradients).sum((1, 2))

    return Block(len(ids), words * width, rows, project)


@register_rule("EmbeddingBackward0")
def embedding(site: Site) -> Block:
    ids = site.saved("indices")
    if site.layout.axis >= ids.ndim:
        raise NotImplementedError
    return lookup(site.node, site.split(ids).flatten(1), site.split(site.gradient).flatten(1, -2))
