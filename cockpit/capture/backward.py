"""See the user's backward passes, the scale of their loss, and the optimizer's steps.

Every call of `backward` ends in one function of `torch.autograd`, which is wrapped while a block is
open. A `TorchFunctionMode` would see them too, but it turns off the fused attention path of a
forward pass inside the block, which changes its bits, and makes compiled code compile again.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property, wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from cockpit.capture.graph import Edge, in_backward_pass, inputs_of
from cockpit.capture.hooks import hooks_hidden
from cockpit.capture.parameters import local_part
from cockpit.internals import Feature, has, internal, warn_once
from cockpit.threads import Patch, patched, replaced
from cockpit.transfers import Reading
from cockpit.vectors import wide

_CLIPPERS = (
    (internal("torch.nn.utils.clip_grad._clip_grads_with_norm_"), "clips", "max_norm"),
    (clip_grad.clip_grad_value_, "clamps", "clip_value"),
)
_SCALED, _NEAR_THE_ROOT = "cockpit.loss_scale", 32


# A compiled function may call `backward`, and the compiler may be loaded only later.
_UNCOMPILED: Any = torch._disable_dynamo if has(Feature.COMPILED_BACKWARD) else lambda f: f
_ENGINE = Patch(torch.autograd, "_engine_run_backward", _UNCOMPILED)


class Backward:
    """One call of `backward`. Only its `reading` waits for an accelerator.

    Attributes:
        scale: The factor of a GradScaler in the loss, as a number or a tensor. None without one.
    """

    def __init__(self, roots: Sequence[Any], seeds: Sequence[Tensor], scaler: Any) -> None:
        self.roots, self._seeds = [r for r in roots if isinstance(r, Tensor)], seeds
        self._has_edges = len(self.roots) < len(roots)
        self.scale: Any
        self._unscaled: Tensor | None
        self.scale, self._unscaled = _scale_in(self.roots) if _Watch.saw_a_scaler else (None, None)
        if self.scale is None and scaler is not None and scaler.is_enabled():
            self.scale = scaler.get_scale()

    @cached_property
    def loss(self) -> Tensor | float | None:
        """Without its scale: a number on the CPU, and else a tensor."""
        total: Any = None
        for root, seed in zip(self.roots, () if self._has_edges else self._seeds, strict=False):
            if root.is_complex() or seed is None:  # autograd refuses a root without a graph
                return None
            value, seed = (
                local_part(root if self._unscaled is None else self._unscaled),
                local_part(seed),
            )
            if value.is_cpu and value.numel() == 1:
                part: Any = value.item() * seed.item()
            else:
                part = (wide(value) * seed).sum()
                part = part.item() if part.is_cpu else part
            total = part if total is None else total + part
        if total is None or self.scale is None or self._unscaled is not None:
            return total
        return total / (self.scale or float("nan") if isinstance(self.scale, float) else self.scale)

    @cached_property
    def reading(self) -> Reading:
        """The loss, the scale, and each seed that is one number, on their way to the host."""
        seeds = (seed if seed is not None and seed.numel() == 1 else None for seed in self._seeds)
        plain = (None if seed is None else local_part(seed).reshape(()) for seed in seeds)
        return Reading([self.loss, self.scale, *plain])

    @property
    def starts_at_a_loss(self) -> bool:
        """Otherwise it goes on from activations, with the gradient that a loss gave them."""
        return all(root.ndim < 2 or root.numel() == 1 for root in self.roots)

    def differentiated(self) -> Tensor:
        """The scalar whose gradient the pass computes, with its graph and its scale."""
        with torch.enable_grad():
            triples = zip(self.roots, self._seeds, self.reading.numbers[2:], strict=True)
            scalars = [root if one == 1 else (root * seed).sum() for root, seed, one in triples]
            return sum(scalars[1:], scalars[0])


def _scale_in(roots: Sequence[Tensor]) -> tuple[Any, Tensor | None]:
    """What `GradScaler.scale` multiplied by and, if its result is the root, what it was given."""
    tops = [Edge(root.grad_fn, root.output_nr) for root in roots if root.grad_fn is not None]
    if len(tops) == len(roots) == 1 and _SCALED in tops[0].node.metadata:
        return tops[0].node.metadata[_SCALED]
    for place, edge in enumerate(tops):
        if _SCALED in edge.node.metadata:
            return edge.node.metadata[_SCALED][0], None
        tops += inputs_of(edge.node) if place < _NEAR_THE_ROOT else []
    return None, None


def watching_backward(
    around: Callable[..., Any], everywhere: bool = False
) -> AbstractContextManager[None]:
    """Each backward pass of this thread, or of all, becomes `around(run, roots, seeds, inputs)`.

    A thread that watches for itself keeps its passes from those who watch all.
    """

    def watched(run: Callable[..., Any], roots: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
        # Not `autograd.grad`, nor the inner pass of a reentrant checkpoint.
        if not kwargs.get("accumulate_grad") or in_backward_pass():
            return run(roots, seeds, *args, **kwargs)
        return around(lambda: run(roots, seeds, *args, **kwargs), roots, seeds, args[2])

    if not has(Feature.STEPS):
        warn_once()
        return nullcontext()
    return _ENGINE.everywhere(watched) if everywhere else _ENGINE(watched)


class OptimizerListener:
    def optimizer_step(self, optimizer: Any, has_closure: bool, is_over: bool) -> None: ...

    def clips(self, parameters: list[Tensor], max_norm: float) -> None:
        """The program clips their gradient by its norm."""

    def clamps(self, parameters: list[Tensor], limit: float) -> None:
        """It clips each element of their gradient."""


class _Watch:
    """The hooks on every optimizer and scaler of the process, for as long as anybody listens."""

    listeners: tuple[weakref.ref[OptimizerListener], ...] = ()
    installed = ExitStack()
    lock = threading.RLock()
    saw_a_scaler = False


def _tell(optimizer: Any, has_closure: bool, is_over: bool) -> None:
    for reference in _Watch.listeners:
        if (listener := reference()) is not None:
            listener.optimizer_step(optimizer, has_closure, is_over)


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        _tell(optimizer, any(map(callable, (*args[1:], *kwargs.values()))), False)


def _after_step(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        _tell(optimizer, False, True)


def _factor_of(scaler: Any) -> Tensor | float:
    if not has(Feature.LOSS_SCALE):
        return scaler.get_scale()
    return scaler._scale.item() if scaler._scale.is_cpu else scaler._scale.clone()


def _labelling(scale: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(scale)
    def labelled(scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if not torch.compiler.is_compiling() and scaled is not outputs:
            pairs = [(outputs, scaled)] if isinstance(scaled, Tensor) else []
            pairs += zip(outputs, scaled, strict=True) if isinstance(scaled, (list, tuple)) else []
            for given, result in pairs:
                if (node := getattr(result, "grad_fn", None)) is not None:
                    factor = _factor_of(scaler)
                    node.metadata[_SCALED], _Watch.saw_a_scaler = (
                        (factor, given.detach().clone()),
                        True,
                    )
        return scaled

    return labelled


def _telling(clip: Callable[..., Any], event: str, limit: str) -> Callable[..., Any]:
    """`limit` is the name of its second argument."""

    @wraps(clip)
    def told(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (args or limit in kwargs):
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            for reference in _Watch.listeners:
                if (listener := reference()) is not None:
                    getattr(listener, event)(parameters, args[0] if args else kwargs[limit])
        return clip(parameters, *args, **kwargs)

    return told


def _without_hooks(script: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """TorchScript would try to compile Cockpit's hooks along with the model."""
    with hooks_hidden(model.modules()):
        return script(model, *args, **kwargs)


def watch_optimizers(listener: OptimizerListener) -> Callable[[], Any]:
    """Tell of each optimizer's step, until the result is called or the listener is collected."""
    reference = weakref.ref(listener)
    with _Watch.lock:
        if not _Watch.listeners:
            enter, scaler = _Watch.installed.enter_context, torch.amp.GradScaler
            enter(register_optimizer_step_pre_hook(_before_step))
            enter(register_optimizer_step_post_hook(_after_step))
            enter(replaced(scaler, "scale", _labelling(scaler.scale)))
            # Programs import these by name, so what their `no_grad` wrappers call is replaced.
            for function, *what in _CLIPPERS:
                inner: Any = getattr(function, "__wrapped__", None)
                for cell in getattr(function, "__closure__", None) or ():
                    if cell.cell_contents is inner:
                        enter(replaced(cell, "cell_contents", _telling(inner, *what)))
            if has(Feature.SCRIPTING):
                enter(patched(torch.jit._recursive, "create_script_module", _without_hooks, True))
        _Watch.listeners += (reference,)
    return weakref.finalize(listener, _stop_watching, reference)


def _stop_watching(reference: object) -> None:
    with _Watch.lock:
        _Watch.listeners = tuple(other for other in _Watch.listeners if other is not reference)
        if not _Watch.listeners:
            _Watch.installed.close()
