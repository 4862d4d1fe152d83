"""Keep the graph of a second derivative small, by computing its large parts again when needed.

`torch.utils.checkpoint` cannot do that: the graph of the gradient saves all that it recomputes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cockpit import limits
from cockpit.capture.calls import autocast, autocast_dtypes
from cockpit.capture.graph import edge_of, require_second_derivative, walk
from cockpit.internals import Feature, has
from cockpit.threads import patched
from cockpit.vectors import wide

# Attention scores or logits: how many are worth slicing, and how many make a slice.
LARGE, SLICE = 2**22, 2**19


class Part(NamedTuple):
    """`function` takes these parts of the inputs, and its results add to these of the outputs."""

    function: Callable[..., Sequence[Tensor | None]]
    inputs: Sequence[Any]
    outputs: Sequence[Any]


def _add_up(parts: Sequence[Part], shapes: Sequence[Any], inputs: Sequence[Tensor]) -> list[Any]:
    totals: list[Any] = [None] * len(shapes)
    for part in parts:
        limits.check()
        results = part.function(*(x[at] for x, at in zip(inputs, part.inputs, strict=True)))
        for i, (result, at) in enumerate(zip(results, part.outputs, strict=True)):
            if result is not None:
                totals[i] = result.new_zeros(shapes[i]) if totals[i] is None else totals[i]
                totals[i][at].add_(result)
    return totals


class Recomputed(torch.autograd.Function):
    """A sum of parts that saves only its inputs. Its derivative is another one.

    It is applied to the parts, a function that gives the outputs, and the inputs.
    """

    @staticmethod
    def forward(ctx: Any, parts: Sequence[Part], outputs: Any, *inputs: Tensor) -> Any:
        ctx.parts = parts
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        return tuple(outputs())

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        given = [i for i, seed in enumerate(seeds) if seed is not None]
        parts = [
            Part(
                partial(_pull_back, part.function, wanted, given),
                [*part.inputs, *(part.outputs[i] for i in given)],
                part.inputs,
            )
            for part in (ctx.parts if given else ())
        ]
        shapes = [x.shape for x in inputs]
        return None, None, *_recomputed(parts, shapes, *inputs, *(seeds[i] for i in given))


def _recomputed(parts: Sequence[Part], shapes: Sequence[Any], *inputs: Tensor) -> Any:
    return Recomputed.apply(parts, partial(_add_up, parts, shapes, inputs), *inputs)


def _pull_back(function: Any, wanted: Sequence[bool], given: list[int], *tensors: Tensor) -> Any:
    is_differentiated = torch.is_grad_enabled()
    inputs = [
        x if is_differentiated and x.requires_grad else x.detach().requires_grad_(needed)
        for x, needed in zip(tensors, wanted, strict=False)
    ]
    with torch.enable_grad():
        results = function(*inputs)
    pairs = zip((results[i] for i in given), tensors[len(wanted) :], strict=True)
    used = [(y, seed) for y, seed in pairs if y is not None and y.requires_grad]
    if not used:
        return [None] * len(wanted)
    tops, seeds = zip(*used, strict=True)
    ends = [x for x, needed in zip(inputs, wanted, strict=True) if needed]
    options = {"create_graph": is_differentiated, "allow_unused": True}
    found = iter(torch.autograd.grad(tops, ends, seeds, **options))
    if is_differentiated:
        require_second_derivative(walk(map(edge_of, tops)))
    return [next(found) if needed else None for needed in wanted]


def _runs(count: int, size: int) -> list[slice]:
    step = max(1, SLICE // size)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def attention_scores(
    causal_from: int | None, scale: float, query: Tensor, key: Tensor, *masks: Tensor
) -> Tensor:
    """The input of the softmax. `causal_from` is the position of the first query."""
    scores = (wide(query) * scale) @ wide(key).mT
    if causal_from is not None:
        masks += (scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(causal_from),)
    for mask in masks:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores


def _attend(causal_from: int | None, scale: float, kept: Any, *tensors: Tensor) -> list[Tensor]:
    query, key, value, *masks = tensors
    scores = attention_scores(causal_from, scale, query, key, *masks)
    weights = torch._safe_softmax(scores, -1) if len(tensors) > 3 else scores.softmax(-1)
    if kept is not None:
        weights = weights * kept[0] / kept[1]
    return [(weights @ wide(value)).to(query.dtype)]


def _attention(
    original: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    shape = () if query.is_nested else (*query.shape[:-1], key.shape[-2])
    if math.prod(shape) <= LARGE or dropout_p >= 1 or not torch.is_grad_enabled():
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return original(query, key, value, attn_mask, dropout_p, is_causal, **options)
    return sliced_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def sliced_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    kept: Tensor | None = None,
) -> Tensor:
    """Head by head, and a few queries at a time. `kept` says which scores dropout keeps."""
    dtypes = autocast_dtypes([query.device])
    tensors = [query, key, value]
    if (dtype := dtypes.get(query.device.type)) and query.dtype != torch.float64:
        tensors = [x.to(dtype) for x in tensors]
    if enable_gqa:
        tensors = [x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in tensors]
    heads = torch.broadcast_shapes(*(x.shape[:-2] for x in tensors))
    shape = (*heads, query.shape[-2], key.shape[-2])
    tensors = [x.expand(*heads, -1, -1) for x in tensors]
    tensors += [] if attn_mask is None else [attn_mask.expand(shape)]
    if dropout_p and kept is None:  # These are the numbers that the CPU's math kernel draws.
        kept = query.new_empty(shape, dtype=torch.bool).bernoulli_(1 - dropout_p)
    factor = query.shape[-1] ** -0.5 if scale is None else scale
    if math.prod(shape) <= LARGE:
        dropout = None if kept is None else (kept, 1 - dropout_p)
        with autocast(dict.fromkeys(dtypes)):
            return _attend(0 if is_causal else None, factor, dropout, *tensors)[0]
    parts = []
    for outer, rows in product(product(*map(range, heads[:-1])), _runs(*shape[-2:])):
        for some in _runs(heads[-1], shape[-2] * shape[-1]) if heads else [...]:
            # No query sees a later key, so those are left out.
            seen = slice(rows.stop if is_causal else None)
            queries, keys = ((*outer, some, at, slice(None)) for at in (rows, seen))
            scores: Any = (*outer, some, rows, seen)
            dropout = None if kept is None else (kept[scores], 1 - dropout_p)
            function = partial(_attend, rows.start if is_causal else None, factor, dropout)
            parts.append(Part(function, [queries, keys, keys, scores][: len(tensors)], [queries]))
    with autocast(dict.fromkeys(dtypes)):
        return _recomputed(parts, [(*shape[:-1], value.shape[-1])], *tensors)[0]


def _cross_entropy(
    original: Callable[..., Tensor],
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """A few positions at a time."""
    if logits.numel() <= LARGE or logits.ndim < 2 or target.is_floating_point():
        return original(logits, target, weight, reduction, ignore_index, label_smoothing)
    dtypes = autocast_dtypes([logits.device])

    def losses(at: Any, part: Tensor) -> list[Tensor]:
        with autocast(dtypes):
            return [original(part, target[at], weight, 0, ignore_index, label_smoothing)]

    runs = _runs(len(logits), logits[0].numel())
    parts = [Part(partial(losses, rows), [rows], [rows]) for rows in runs]
    (each,) = _recomputed(parts, [target.shape], logits)
    if reduction != 1:
        return each.sum() if reduction else each
    counted = target[target != ignore_index]
    return each.sum() / (len(counted) if weight is None else weight[counted].sum())


def _max_pool(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """On Apple's GPUs, only the form with indices has a second derivative."""
    if args and not args[0].is_cpu:
        return torch.ops.aten.max_pool2d_with_indices(*args, **kwargs)[0]
    return original(*args, **kwargs)


@contextmanager
def in_slices() -> Iterator[None]:
    """Inside, this thread's large attentions and cross-entropies keep nothing but their inputs."""
    with ExitStack() as stack:
        stack.enter_context(patched(F, "scaled_dot_product_attention", _attention))
        if has(Feature.LOSSES):
            stack.enter_context(patched(torch._C._nn, "cross_entropy_loss", _cross_entropy))
        stack.enter_context(patched(torch, "max_pool2d", _max_pool))
        yield
