"""Weights that are broadcast over the batch: biases, scales, position embeddings, class tokens."""

from torch import Tensor

from cockpit.engines.layers.registry import Site, register_rule
from cockpit.vectors import wide


def sum_to_weight(site: Site, gradient: Tensor) -> Tensor:
    """Undo the broadcast of the weight to the output's shape, within each sample."""
    padded = (1,) * (gradient.ndim - len(site.shape)) + site.shape
    per_sample = site.split(wide(gradient))
    if padded[site.layout.axis] != 1:
        raise NotImplementedError  # the weight itself has an entry per sample
    return per_sample.sum_to_size(site.batch_size, *padded)


@register_rule("ExpandBackward0")
def expansion(site: Site) -> Tensor:
    return sum_to_weight(site, site.gradient)


@register_rule("RepeatBackward0")
def repetition(site: Site) -> Tensor:
    per_sample = site.split(site.gradient)
    repeats = list(site.saved("repeats"))
    if repeats.pop(site.layout.axis) != site.batch_size or any(r != 1 for r in repeats):
        raise NotImplementedError
    return per_sample.clone()


@register_rule("AddBackward0", "SubBackward0")
def addition(site: Site) -> Tensor:
    sign = -1 if site.node.name() == "SubBackward0" else 1
    return sum_to_weight(site, site.gradient) * (sign * site.saved("alpha") if site.operand else 1)


@register_rule("MulBackward0")
def scaling(site: Site) -> Tensor:
    other = site.saved("self" if site.operand else "other")
    return sum_to_weight(site, wide(site.gradient) * other)
