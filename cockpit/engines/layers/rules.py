"""Rules: each sample's part of a weight's gradient, by the operation that uses it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from cockpit import limits
from cockpit.capture.graph import Node, call_node, operand, signed
from cockpit.engines.autograd import BATCH_NORMS
from cockpit.engines.blocks import Block, Computed, Factored, OuterProduct, outer
from cockpit.engines.layout import Layout
from cockpit.transfers import Reading, sent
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


@register_rule("LinearBackward0")
def linear_layer(site: Site) -> Tensor | Block:
    """On Apple's GPUs it is one operation, from (..., I) to (..., O)."""
    if site.operand == 0 or len(site.shape) != 3 - site.operand:
        raise NotImplementedError
    if site.layout.axis == site.gradient.ndim - 1:
        raise NotImplementedError
    if site.operand == 2:
        return sum_to_weight(site, site.gradient)
    return outer(*(site.split(t).flatten(1, -2) for t in (site.gradient, site.saved("input"))))


@register_rule("MvBackward0")
def matrix_vector_product(site: Site) -> Tensor:
    if site.operand != 1:
        raise NotImplementedError
    return site.split(site.saved("self") * site.gradient[:, None]).sum(1)


_WEIGHT, _BIAS = 1, 2
_GEOMETRY = ("stride", "padding", "dilation", "transposed", "output_padding")


def _patches(inputs: Tensor, kernel: Sequence[int], geometry: Sequence[Any]) -> Tensor:
    """(B, N, C, ...) to (B, C · kernel, N · positions): what the kernel meets at each position."""
    rank = len(kernel)
    stride, padding, dilation = (sizes * (rank // len(sizes)) for sizes in geometry[:3])
    windows = pad(inputs, [width for width in reversed(padding) for _ in range(2)])
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), 3):
        windows = windows.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
    order = 0, 2, *range(3 + rank, 3 + 2 * rank), 1, *range(3, 3 + rank)
    return windows.permute(order).reshape(len(inputs), inputs.shape[2] * math.prod(kernel), -1)


@register_rule("ConvolutionBackward0")
def convolution(site: Site) -> Tensor | Block:
    """Input (N, C, ...) and output gradient (N, O, ...), where a sample may own several of N."""
    if site.layout.axis != 0 or site.operand not in (_WEIGHT, _BIAS):
        raise NotImplementedError
    outputs = site.split(site.gradient)
    if site.operand == _BIAS:
        return wide(outputs).flatten(3).sum((1, 3))
    return _kernels(site, site.split(site.saved("input")), outputs)


@register_rule("ConvolutionBackwardBackward0")
def slope_of_a_convolution(site: Site) -> Tensor | Block:
    """In a gradient penalty. It runs backward, so its gradient has the input's place."""
    if site.layout.axis != 0 or site.operand != 2:
        raise NotImplementedError
    return _kernels(site, site.split(site.gradient), site.split(site.saved("grad_output")))


def _kernels(site: Site, inputs: Tensor, outputs: Tensor) -> Tensor | Block:
    shape = site.shape
    geometry, groups = [site.saved(name) for name in _GEOMETRY], site.saved("groups")

    # In late layers the patches are smaller than the rows, and a product is up to 3 times faster.
    has_few_positions = outputs[0].numel() <= 2 * shape[0] ** 2
    by_patches = has_few_positions and groups == 1 and not site.saved("transposed")

    def rows(which: slice) -> Tensor:
        if by_patches:
            patches = _patches(wide(inputs[which]), shape[2:], geometry)
            return wide(outputs[which]).transpose(1, 2).flatten(2) @ patches.mT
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

    block = Computed(site.batch_size, math.prod(shape), inputs.device, rows, project)
    # Early layers have small kernels and large maps: there the rows are the smaller thing to keep.
    return block.rows(slice(None)) if block.size <= outputs[0].numel() // 4 else block


def _in_table(node: Node, ids: Tensor, gradients: Tensor) -> Block:
    """Ids (B, T) and their gradients (B, T, D): each sample adds to the rows that it looked up."""
    ids = sent(ids.long(), gradients.device)
    return Factored([OuterProduct(ids, gradients, Reading([ids]))], operand(node, 0).shape[0])


def lookup(node: Node, ids: Tensor, gradients: Tensor) -> Block:
    """The same for an embedding, whose padding gets no gradient."""
    if node._saved_scale_grad_by_freq:
        raise NotImplementedError
    return _in_table(node, ids, gradients * (ids != signed(node._saved_padding_idx))[..., None])


def _by_position(site: Site, ids: Tensor) -> tuple[Tensor, Tensor]:
    if site.layout.axis >= ids.ndim:
        raise NotImplementedError
    own = site.split(ids).flatten(1)
    return own, site.split(site.gradient).reshape(*own.shape, -1)


@register_rule("EmbeddingBackward0")
def embedding(site: Site) -> Block:
    return lookup(site.node, *_by_position(site, site.saved("indices")))


@register_rule("IndexBackward0", "IndexSelectBackward0")
def indexing(site: Site) -> Block:
    """`table[ids]` and `table.index_select(0, ids)`."""
    if site.node.name() == "IndexBackward0":
        ids, *others = site.saved("indices")
    else:
        ids, others = site.saved("index"), [signed(site.saved("dim")) % len(site.shape) or None]
    if ids is None or ids.dtype.itemsize < 4 or any(other is not None for other in others):
        raise NotImplementedError  # a mask, or another axis
    ids, gradients = _by_position(site, ids % site.shape[0])
    return _in_table(site.node, ids, gradients)


_MEAN, _MAX = 1, 2


@register_rule("EmbeddingBagBackward0")
def embedding_bag(site: Site) -> Block:
    """Each id gets the gradient of its bag. The samples' lists are padded to one length."""
    ids, starts, mode = site.saved("indices"), site.saved("offsets"), site.saved("mode")
    if site.operand != 0 or site.layout.axis != 0 or mode == _MAX or not len(ids):
        raise NotImplementedError
    bag_count, places = len(site.gradient), torch.arange(len(ids), device=ids.device)
    bags = torch.bucketize(places, starts[:bag_count].long(), right=True) - 1
    kept = (ids != signed(site.saved("padding_idx"))).to(site.gradient.dtype)
    shares = site.saved("per_sample_weights")
    if mode == _MEAN:
        shares = 1 / kept.new_zeros(bag_count).index_add_(0, bags, kept).clamp_(min=1)[bags]
    gradients = site.gradient[bags] if shares is None else site.gradient[bags] * shares[:, None]
    samples = torch.arange(site.batch_size, device=ids.device)
    owners = site.layout.along_axis(samples, bag_count)[bags]
    order, lengths = owners.argsort(), owners.bincount(minlength=site.batch_size).tolist()
    padded = (pad_sequence(t[order].split(lengths), batch_first=True) for t in (ids, gradients))
    return lookup(site.node, *padded)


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


def _rms_norm(site: Site) -> Tensor:
    inputs, rank = wide(site.saved("input")), len(site.shape)
    return inputs * site.saved("result1").reshape(*inputs.shape[:-rank], *[1] * rank)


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
register_rule("FusedRmsNormBackward0")(partial(_norm_rule, sum_to_weight, _rms_norm))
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
        limits.check()
        mask = torch.arange(batch_size, device="cpu") == sample
        masked = [
            None if g is None or slot not in layouts else layouts[slot].weigh(g, mask)
            for slot, g in enumerate(gradients)
        ]
        found = call_node(node, masked)[weight]
        return edge.filled(0) if found is None else found

    def rows(which: slice) -> Tensor:
        return torch.stack([of_sample(sample) for sample in range(batch_size)[which]])

    return Computed(batch_size, math.prod(edge.shape), edge.device, rows)
