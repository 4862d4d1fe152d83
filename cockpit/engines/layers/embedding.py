"""Embedding tables."""

from torch import Tensor

from cockpit.capture.graph import Node, operand, signed
from cockpit.engines.blocks import Block
from cockpit.engines.factored import Factored, OuterProduct
from cockpit.engines.layers.registry import Site, register_rule


def lookup(node: Node, ids: Tensor, gradients: Tensor) -> Block:
    """Ids (B, T) and their gradients (B, T, D): each sample adds to the rows that it looked up."""
    if node._saved_scale_grad_by_freq:
        raise NotImplementedError
    kept = ids != signed(node._saved_padding_idx)
    return Factored(
        [OuterProduct(ids.long(), gradients * kept[..., None])], operand(node, 0).shape[0]
    )


@register_rule("EmbeddingBackward0")
def embedding(site: Site) -> Block:
    ids = site.saved("indices")
    if site.layout.axis >= ids.ndim:
        raise NotImplementedError
    return lookup(site.node, site.split(ids).flatten(1), site.split(site.gradient).flatten(1, -2))
