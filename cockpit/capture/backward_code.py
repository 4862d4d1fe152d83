"""The user's code in Cockpit's own backward passes: custom Functions, and hooks on gradients.

It may count its calls or overwrite what it saved, as fused kernels do. So each call runs in a
sandbox and on copies of its tensors, and leaves the graph as the forward pass built it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.hooks import RemovableHandle

from cockpit.capture.graph import (
    CUT,
    SANDBOXED,
    Node,
    NoSecondDerivative,
    edge_of,
    follow,
    has_graph,
    inputs_of,
    is_custom,
)
from cockpit.capture.reachable import is_a
from cockpit.capture.sandbox import Sandbox
from cockpit.capture.snapshot import Snapshot, memory_of
from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.errors import Skip, raise_if_exhausted, reason_of
from cockpit.threads import patched

_OURS = ("torch.utils.hooks", "backpack", "cockpit.")
_STATE = "cockpit.state"


def _sandboxed(function: Callable[..., Any], *arguments: Any, kept: Any = None) -> Any:
    """`kept` is a dict in which the search for state is kept for later calls."""
    snapshot = (kept or {}).get(_STATE)
    snapshot = snapshot or Snapshot([function, map_tensors(arguments, lambda _: None)])
    arguments = map_tensors(arguments, Tensor.clone)
    own = tensors_in(arguments)
    # It may differentiate a part of the graph that it belongs to, as an implicit layer does.
    graphs = {key: t for key, t in snapshot.leaves.items() if is_a(t, Tensor) and not t.is_leaf}
    if kept is not None and not graphs:  # A graph that held itself would never be freed.
        kept[_STATE] = snapshot
    with Sandbox(snapshot, graphs) as sandbox:
        sandbox.copies.owned.update(map(memory_of, own))
        return sandbox.copies(function)(*sandbox.copies(arguments))


def _apply(apply: Callable[..., Any], node: Node, *gradients: Any) -> Any:
    if not is_custom(node) or SANDBOXED in node.metadata:
        return apply(node, *gradients)
    context = SimpleNamespace(
        **vars(node), saved_tensors=node.saved_tensors, needs_input_grad=node.needs_input_grad
    )
    context.saved_variables, owner = context.saved_tensors, node._forward_cls
    backward = owner.backward if owner.vjp is torch.autograd.Function.vjp else owner.vjp
    # `owner` is among the arguments so that the state of its class is put back.
    try:
        results = _sandboxed(
            lambda *given: backward(*given[1:]), owner, context, *gradients, kept=node.metadata
        )
    except RuntimeError as error:
        raise_if_exhausted(error)
        if isinstance(error, Skip) or not torch.is_grad_enabled():
            raise
        raise NoSecondDerivative(f"{node.name()} raises {reason_of(error)}", [owner]) from error
    depends = torch.is_grad_enabled() and any(g.requires_grad for g in tensors_in(gradients))
    if depends and not all(result.requires_grad for result in tensors_in(results)):
        node.metadata[CUT] = True
    elif torch.is_grad_enabled():
        given = tensors_in((gradients, context.saved_tensors))
        if any(_was_overwritten(result, given) for result in tensors_in(results)):
            node.metadata[CUT] = True
    return results


def _was_overwritten(result: Tensor, given: list[Tensor]) -> bool:
    """Whether its graph calls it a copy of one of these, though a kernel has written to it."""
    if not has_graph(result) or result.layout != torch.strided:
        return False
    by_edge = {edge_of(tensor): tensor for tensor in given if has_graph(tensor)}
    chain, start = follow(edge_of(result), lambda e: e in by_edge or not inputs_of(e.node))
    if start not in by_edge:
        return False
    with torch.no_grad():
        expected = chain(by_edge[start]).to(result)
        return not torch.allclose(result, expected, rtol=1e-3, atol=0, equal_nan=True)


@contextmanager
def functions_sandboxed() -> Iterator[None]:
    """For this thread's backward passes, which then stay on it."""
    with ExitStack() as stack:
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(patched(BackwardCFunction, "apply", _apply))
        yield


def _guarded(hook: Any) -> Any:
    is_ours = str(getattr(hook, "__module__", "")).startswith(_OURS)
    return hook if is_ours else partial(_hook_or_nothing, hook)


def _hook_or_nothing(hook: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return _sandboxed(hook, *arguments)
    except Skip as skip:
        raise_if_exhausted(skip)
        return None  # If it would have changed the gradient, the replay fails its check.


@contextmanager
def hooks_sandboxed() -> Iterator[None]:
    """For the hooks that are registered inside, and fire later."""
    handles: list[RemovableHandle] = []

    def note(init: Callable[..., None], handle: RemovableHandle, *args: Any, **kwargs: Any) -> None:
        init(handle, *args, **kwargs)
        handles.append(handle)

    def register(method: Any, module: nn.Module, hook: Any, *args: Any, **kwargs: Any) -> Any:
        return method(module, _guarded(hook), *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(patched(RemovableHandle, "__init__", note))
        # A module's hooks are built into the graph at once, and may be gone from the module later.
        for name in ("register_full_backward_hook", "register_full_backward_pre_hook"):
            stack.enter_context(patched(nn.Module, name, register))
        for name in ("__enter__", "__exit__"):  # A replay keeps its tensors as they are.
            stack.enter_context(patched(saved_tensors_hooks, name, lambda *_: None))
        yield
    for handle in handles:
        if handle.id in (hooks := handle.hooks_dict_ref() or {}):
            hooks[handle.id] = _guarded(hooks[handle.id])
