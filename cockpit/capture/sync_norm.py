"""Replay SyncBatchNorm on one rank, with the sums over all ranks that the user's passes had."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cockpit.capture.graph import Node, is_custom
from cockpit.errors import Skip
from cockpit.threads import patched

OF_THE_BATCH = "_OfTheBatchBackward"
_NO_CURVATURE = (
    "SyncBatchNorm's second derivative runs through the other ranks' samples; leave curvature out "
    "with quantities='economy'"
)
_UNSEEN = "a SyncBatchNorm that no gradient reaches cannot be replayed; put it in eval mode"


@dataclass
class _Statistics:
    """Of one call, by channel. The last two are the means of dy and of dy · (x − mean)."""

    mean: Any = None
    inverse_std: Any = None
    slope: Any = 0.0
    slope_by_input: Any = 0.0


class _OfTheBatch(torch.autograd.Function):
    """Adds the gradient that reaches the input by way of the batch's mean and variance."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, of_all: _Statistics) -> Tensor:
        ctx.save_for_backward(x, gain)
        ctx.of_all = of_all
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        (x, gain), of_all = ctx.saved_tensors, ctx.of_all
        centred = x.movedim(1, -1) - of_all.mean
        shared = gain * (of_all.slope + centred * of_all.inverse_std**2 * of_all.slope_by_input)
        # A pass that leaves the samples out, as the penalty's does, gets nothing of theirs.
        return gradient - (shared.movedim(-1, 1) * gradient.any()).to(gradient), None, None


class JoinedStatistics:
    """Those of a micro-batch's calls of SyncBatchNorm, by the order of their nodes."""

    def __init__(self) -> None:
        self._calls: dict[int, _Statistics] = {}
        self._running = _Statistics()
        self._function: Any = None

    @contextmanager
    def recording(self, nodes: Iterable[Node]) -> Iterator[None]:
        """Around the user's backward pass, which an accelerator runs on another thread."""
        with ExitStack() as stack:
            if own := list(filter(_is_pytorchs, nodes)):
                self._function = own[0]._forward_cls
                stack.enter_context(patched(torch, "batch_norm_backward_reduce", self._first, True))
                stack.enter_context(patched(torch, "batch_norm_backward_elemt", self._second, True))
            for node in own:
                stack.enter_context(
                    node.register_prehook(partial(self._begin, node._sequence_nr()))
                )
            del nodes, own
            yield

    def _begin(self, order: int, _gradients: Any) -> None:
        self._running = self._calls.setdefault(order, _Statistics())

    def _first(self, kernel: Any, *args: Any) -> Any:
        self._running.mean, self._running.inverse_std = (t.detach() for t in args[2:4])
        return kernel(*args)

    def _second(self, kernel: Any, *args: Any) -> Any:
        slope, slope_by_input, counts = (t.detach() for t in args[5:8])
        self._running.slope += slope / counts.sum()
        self._running.slope_by_input += slope_by_input / counts.sum()
        return kernel(*args)

    def replaying(self, second_order: bool) -> AbstractContextManager[None]:
        """Around all forward passes of a replay."""
        if not self._calls:
            return nullcontext()
        calls = (self._calls[order] for order in sorted(self._calls))
        return patched(self._function, "apply", partial(_normalised, calls, second_order))


def _is_pytorchs(node: Node) -> bool:
    return node.name() == "SyncBatchNormBackward" and not is_custom(node)


def _normalised(
    calls: Iterator[_Statistics], second_order: bool, _apply: Any, x: Tensor, *args: Any
) -> Tensor:
    weight, bias, _, _, epsilon = args[:5]
    has_a_node = any(t is not None and t.requires_grad for t in (x, weight, bias))
    if not (has_a_node and torch.is_grad_enabled()) or (of_all := next(calls, None)) is None:
        raise Skip(_UNSEEN)
    if x.requires_grad:
        if second_order:
            raise Skip(_NO_CURVATURE)
        gain = of_all.inverse_std * (1 if weight is None else weight.detach())
        x = _OfTheBatch.apply(x, gain, of_all)
    variance = of_all.inverse_std**-2 - epsilon
    return F.batch_norm(x, of_all.mean, variance, weight, bias, eps=epsilon)
