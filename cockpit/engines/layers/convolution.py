"""Convolutions of any rank: strided, dilated, grouped or transposed."""

import math

import torch
from torch import Tensor

from cockpit.engines.blocks import Block, Computed
from cockpit.engines.layers.registry import Site, register_rule
from cockpit.vectors import wide

_WEIGHT, _BIAS = 1, 2
_GEOMETRY = ("stride", "padding", "dilation", "transposed", "output_padding")


@register_rule("ConvolutionBackward0")
def convolution(site: Site) -> Tensor | Block:
    """Input (N, C, ...) and output gradient (N, O, ...), where a sample may own several of N."""
    if site.layout.axis != 0 or site.operand not in (_WEIGHT, _BIAS):
        raise NotImplementedError
    outputs = site.split(site.gradient)
    if site.operand == _BIAS:
        return wide(outputs).flatten(3).sum((1, 3))
    inputs, shape = site.split(site.saved("input")), site.shape
    geometry, groups = [site.saved(name) for name in _GEOMETRY], site.saved("groups")

    def rows(which: slice) -> Tensor:
        # With the samples as groups of one wide convolution, each gets a weight of its own.
        a, d = (wide(t[which]).transpose(0, 1).flatten(1, 2) for t in (inputs, outputs))
        count = len(inputs[which])
        weight = a.new_empty(1).expand(count * shape[0], *shape[1:])
        return torch.ops.aten.convolution_backward(
            d, a, weight, None, *geometry, count * groups, (False, True, False)
        )[1]

    def project(direction: Tensor) -> Tensor:
        a = wide(inputs).flatten(0, 1)
        weight = direction.view(shape).to(a.dtype)
        moved = torch.ops.aten.convolution(a, weight, None, *geometry, groups)
        return (moved.view(outputs.shape) * outputs).flatten(1).sum(1)

    block = Computed(site.batch_size, math.prod(shape), rows, project)
    # Early layers have small kernels and large maps: there the rows are the smaller thing to keep.
    return block.rows(slice(None)) if block.size <= outputs[0].numel() // 4 else block
