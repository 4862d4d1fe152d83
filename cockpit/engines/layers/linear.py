"""Matrix products: Linear, and the projections inside attention and recurrent layers."""

from torch import Tensor

from cockpit.engines.blocks import Block
from cockpit.engines.factored import outer
from cockpit.engines.layers.elementwise import sum_to_weight
from cockpit.engines.layers.registry import Site, register_rule


def _product(site: Site, weight_on_right: bool, other: Tensor) -> Block:
    """For (N, I) @ (I, O): Σₜ aₜ ⊗ dₜ over the rows t of a sample. Mirrored for W @ x."""
    if site.layout.axis != (0 if weight_on_right else 1):
        raise NotImplementedError
    inputs, outputs = site.split(other), site.split(site.gradient)
    return outer(inputs, outputs) if weight_on_right else outer(outputs.mT, inputs.mT)


@register_rule("MmBackward0")
def matrix_product(site: Site) -> Block:
    return _product(site, site.operand == 1, site.saved("self" if site.operand else "mat2"))


@register_rule("AddmmBackward0")
def affine_map(site: Site) -> Tensor | Block:
    if site.saved("alpha") != 1 or site.saved("beta") != 1:
        raise NotImplementedError
    if site.operand == 0:
        return sum_to_weight(site, site.gradient)
    return _product(site, site.operand == 2, site.saved("mat1" if site.operand == 2 else "mat2"))


@register_rule("MvBackward0")
def matrix_vector_product(site: Site) -> Tensor:
    if site.operand != 1:
        raise NotImplementedError
    return site.split(site.saved("self") * site.gradient[:, None]).sum(1)
