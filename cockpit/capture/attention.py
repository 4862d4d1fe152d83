"""Recognise attention in an autograd graph, and take the largest logit of a fused kernel.

Attention is a fused kernel, or a softmax that stands between two products of activations. The
softmax of a classifier or a router follows a product with weights, and that of a contrastive loss
weighs no values.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from cockpit import limits
from cockpit.capture.graph import CHECKPOINT, COMPILED, LEAF, Edge, Node, follow, inputs_of
from cockpit.capture.recompute import SLICE, attention_scores

SOFTMAXES = ("SoftmaxBackward0", "SafeSoftmaxBackward0")
_BATCHED, _PLAIN = ("Bmm", "Baddbmm"), ("Mm", "Mv", "Addmm")
_BARRIERS = (*_BATCHED, *_PLAIN, "Convolution", "Softmax", "SafeSoftmax", "ScaledDotProduct")
# Operations between a product and its softmax: scales, masks, biases, casts and views.
_FARTHEST = 24


def _is_product_of_activations(node: Node) -> bool:
    if node.name().startswith(_BATCHED):
        return True
    if not node.name().startswith(_PLAIN):
        return False
    factors = [Edge(*pair) for pair in node.next_functions[-2:]]
    return all(f.node and follow(f, lambda _: False)[1].node.name() != LEAF for f in factors)


def _path(start: Edge, is_end: Callable[[Node], bool]) -> list[Edge] | None:
    """The shortest way down to such a node that crosses no layer."""
    paths, seen = deque([[start]]), {start.node}
    while paths:
        path = paths.popleft()
        if is_end(node := path[-1].node):
            return path
        if len(path) < _FARTHEST and not node.name().startswith(_BARRIERS):
            new = [edge for edge in inputs_of(node) if edge.node not in seen]
            seen.update(edge.node for edge in new)
            paths.extend([*path, edge] for edge in new)
    return None


def path_to_product(scores: Edge) -> list[Edge] | None:
    """From the input of a softmax down to the product of queries and keys, if there is one."""
    return _path(scores, _is_product_of_activations)


def attention_logits_in(nodes: Sequence[Node]) -> Iterator[Edge]:
    """The inputs of the softmaxes that are attention."""
    if not any(node.name() in SOFTMAXES for node in nodes):
        return
    for factor in (
        e for node in filter(_is_product_of_activations, nodes) for e in inputs_of(node)
    ):
        if path := _path(factor, lambda node: node.name() in SOFTMAXES):
            (scores,) = inputs_of(path[-1].node)
            if path_to_product(scores):
                yield scores


def may_attend(nodes: Sequence[Node]) -> bool:
    """Compiled code and a reentrant checkpoint do not show what they hold."""
    hiding = "ScaledDotProduct", COMPILED, CHECKPOINT
    return any(node.name().startswith(hiding) for node in nodes) or any(attention_logits_in(nodes))


def largest_logit(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """Of `scaled_dot_product_attention` with these arguments, which never forms its logits."""
    shape = (*query.shape[:-1], key.shape[-2])
    tensors = [query, key] if mask is None else [query, key, mask.expand(shape)]
    if query.ndim > 2:  # Groups of query heads may share a key head.
        tensors = [x.unflatten(-3, (key.shape[-3], -1)) for x in tensors]
    factor = query.shape[-1] ** -0.5 if scale is None else scale
    peaks = []
    for first, (queries, keys, *masks) in _slices(0, *tensors):
        limits.check()
        # No query sees a later key, so those are left out.
        seen = slice(first + queries.shape[-2] if is_causal else None)
        parts = queries, keys[..., seen, :], *(mask[..., seen] for mask in masks)
        peaks.append(attention_scores(first if is_causal else None, factor, *parts).amax())
    return torch.stack(peaks).amax()


def _slices(
    first: int, query: Tensor, key: Tensor, *masks: Tensor
) -> Iterator[tuple[int, list[Tensor]]]:
    """Parts with few enough logits, each after the position of its first query."""
    count = math.prod(query.shape[:-1]) * key.shape[-2]
    axis = next((axis for axis, size in enumerate(query.shape[:-1]) if size > 1), None)
    if count <= SLICE or axis is None:
        yield first, [query, key, *masks]
        return
    size, is_rows = query.shape[axis], axis == query.ndim - 2
    stride = max(1, SLICE * size // count)
    for start in range(0, size, stride):
        at = (*[slice(None)] * axis, slice(start, start + stride))
        keys = key if is_rows or key.shape[axis] == 1 else key[at]
        yield from _slices(first + start * is_rows, query[at], keys, *(m[at] for m in masks))
