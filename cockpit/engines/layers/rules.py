"""Rules: each sample's part of a weight's gradient, by the operation that uses it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.graph import Node, call_node, operand, signed
from cockpit.engines.autograd import BATCH_NORMS
from cockpit.engines.blocks import Block, Computed, Factored, OuterProduct, outer
from cockpit.engines.layout import Layout
from cockpit.vectors import wide


@dataclass(frozen=True)
class Site:
    """An operation at which a weight meets the samples.

    Attributes:
        node: The operation's autograd node; for a custom Function, its `ctx`.
        operand: Which of the operation's tensor arguments is the weight.
        gradient: The gradient of the operation's output.
        layout: Where the samples are in that output.
        batch_size: The number of samples.
    """

    node: Node
    operand: int
    gradient: Tensor
    layout: Layout
    batch_size: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The weight's shape."""
        return operand(self.node, self.operand).shape

    def saved(self, name: str) -> Any:
        """What a built-in operation saved for its backward formula."""
        value = getattr(self.node, f"_saved_{name}")
        if not isinstance(value, Tensor):
            return value
        # Data may sit in a buffer that the loader refills.
        return value.detach() if value.requires_grad else value.clone()

    def split(self, tensor: Tensor) -> Tensor:
        """A tensor that is laid out like the output, with a new first axis for the samples."""
        return self.layout.split(tensor, self.batch_size)


Rule = Callable[[Site], Tensor | Block]
RULES: dict[str, Rule] = {}


def register_rule(*operations: str | type[torch.autograd.Function]) -> Callable[[Rule], Rule]:
    """Make the decorated function the rule for these operations.

    Name a built-in operation as `tensor.grad_fn.name()` does, or give a custom Function's class.
    The rule returns each sample's part of the weight's gradient, shape (B, *weight), or raises
    NotImplementedError to leave a case to the generic rule. The self-check tests it.
    """
    names = [_name_of(operation) for operation in operations]

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _name_of(operation: object) -> str:
    if isinstance(operation, str):
        return operation
    if isinstance(operation, type) and issubclass(operation, torch.autograd.Function):
        return f"{operation.__name__}Backward"
    raise TypeError(
        f"a rule belongs to an autograd Function or an operation's name, got {operation!r}; "
        "a module made of built-in operations is served by the rules for those"
    )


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


def lookup(node: Node, ids: Tensor, gradients: Tensor) -> Block:
    """Ids (B, T) and their gradients (B, T, D): each sample adds to the rows that it looked up."""
    if node._saved_scale_grad_by_freq:
        raise NotImplementedError
    kept = ids != signed(node._saved_padding_idx)
    term = OuterProduct(ids.long(), gradients * kept[..., None])
    return Factored([term], operand(node, 0).shape[0])


@register_rule("EmbeddingBackward0")
def embedding(site: Site) -> Block:
    ids = site.saved("indices")
    if site.layout.axis >= ids.ndim:
        raise NotImplementedError
    return lookup(site.node, site.split(ids).flatten(1), site.split(site.gradient).flatten(1, -2))


_SCALE, _SHIFT = 1, 2


def _per_channel(site: Site, values: Tensor) -> Tensor:
    """(N, C, ...) to (B, C)."""
    if site.layout.axis == 1:
        # InstanceNorm: every sample has channels of its own, and the weight was repeated.
        raise NotImplementedError
    per_sample = site.split(wide(values)).movedim(2, 1)
    return per_sample.flatten(2).sum(2)


def _norm_rule(
    total: Callable[[Site, Tensor], Tensor], normalised: Callable[[Site], Tensor], site: Site
) -> Tensor:
    """For normalised · weight + bias. `total` sums from the output's shape to the weight's."""
    if site.operand not in (_WEIGHT, _BIAS):
        raise NotImplementedError
    return total(site, site.gradient if site.operand == _BIAS else normalised(site) * site.gradient)


def _layer_norm(site: Site) -> Tensor:
    return (wide(site.saved("input")) - site.saved("result1")) * site.saved("result2")


def _group_norm(site: Site) -> Tensor:
    inputs, mean, inverse_std = wide(site.saved("input")), *map(site.saved, ("result1", "result2"))
    grouped = (inputs.reshape(*mean.shape, -1) - mean[..., None]) * inverse_std[..., None]
    return grouped.view(inputs.shape)


def _batch_norm(site: Site) -> Tensor:
    if site.saved("training"):
        mean, inverse_std = site.saved("result1"), site.saved("result2")
    else:
        epsilon = site.saved("eps" if hasattr(site.node, "_saved_eps") else "epsilon")
        mean = site.saved("running_mean")
        inverse_std = (site.saved("running_var") + epsilon).rsqrt()
    channels = (-1, *[1] * (site.gradient.ndim - 2))
    return (wide(site.saved("input")) - mean.view(channels)) * inverse_std.view(channels)


register_rule("NativeLayerNormBackward0")(partial(_norm_rule, sum_to_weight, _layer_norm))
register_rule("NativeGroupNormBackward0")(partial(_norm_rule, _per_channel, _group_norm))
register_rule(*BATCH_NORMS)(partial(_norm_rule, _per_channel, _batch_norm))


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
            None if g is None or slot not in layouts else layouts[slot].weigh(g, mask)
            for slot, g in enumerate(gradients)
        ]
        found = call_node(node, masked)[weight]
        return edge.filled(0) if found is None else found

    def rows(which: slice) -> Tensor:
        return torch.stack([of_sample(sample) for sample in range(batch_size)[which]])

    return Computed(batch_size, math.prod(edge.shape), rows)
