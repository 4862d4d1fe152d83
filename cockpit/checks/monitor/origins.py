"""Find the module that made a NaN, or that overwrote what the backward pass needs."""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.graph import Edge, Node, leaf_of, walk
from cockpit.capture.trees import tensors_in
from cockpit.checks.monitor.moments import is_plain
from cockpit.checks.monitor.rerun import Rerun

_FINITE, _INFINITE, _NAN = range(3)


def origin(kind: str, where: str | None = None, operation: str | None = None) -> dict[str, Any]:
    return {"kind": kind, "where": where, "operation": operation}


def _state(tree: Any) -> int:
    tensors = [t.detach() for t in tensors_in(tree) if t.is_floating_point() and is_plain(t)]
    bad = [tensor for tensor in tensors if not tensor.isfinite().all()]
    return _NAN if any(t.isnan().any() for t in bad) else _INFINITE if bad else _FINITE


def non_finite_origin(rerun: Rerun, backward: bool = True) -> dict[str, Any] | None:
    """Where a pass first makes NaN or Inf, or None if it makes neither.

    Args:
        rerun: The pass.
        backward: If its output is finite, also differentiate that.

    Returns:
        `kind` is "input", "parameter", "forward" or "backward". `where` names the column, the
        parameter or the module, and `operation` the autograd node.
    """
    arguments = rerun.call.args, rerun.call.kwargs
    if _state(arguments) == _NAN:
        return _in_the_input(arguments)
    for name, parameter in rerun.model.named_parameters():
        if _state(parameter) != _FINITE:
            return origin("parameter", name)
    found = _in_the_forward_pass(rerun)
    return found or (_in_the_backward_pass(rerun) if backward else None)


def _in_the_input(arguments: Any) -> dict[str, Any]:
    tensor = next(t for t in tensors_in(arguments) if _state(t) == _state(arguments))
    if tensor.ndim != 2:
        return origin("input", "input")
    return origin("input", f"input column {int((~tensor.isfinite()).any(0).nonzero()[0])}")


def _in_the_forward_pass(rerun: Rerun) -> dict[str, Any] | None:
    """Masks hold Inf by design, so one counts only if it lasts until a NaN or the output."""
    stack: list[str] = []
    suspect: list[str | None] = []
    states: list[int] = []

    def see(maker: str | None, tree: Any) -> None:
        before = states[-1] if states else _FINITE
        if before != _NAN:
            states.append(_state(tree))
            if before == _FINITE and states[-1] != _FINITE:
                suspect[:] = [maker]

    def enter(name: str, arguments: Any) -> None:
        see(stack[-1] if stack else None, arguments)
        stack.append(name)

    with rerun.running(enter, lambda _, result: see(stack.pop(), result)) as run:
        if _state(run()) == _FINITE:
            return None
    if suspect[0] is None:
        return _in_the_input((rerun.call.args, rerun.call.kwargs))
    return origin("forward", suspect[0])


def _in_the_backward_pass(rerun: Rerun) -> dict[str, Any] | None:
    # Nodes are numbered as they are made, so the numbers say which module made which.
    stack: list[str] = []
    spans: list[tuple[int, str]] = []
    found: list[Node] = []

    def turn(name: str | None) -> None:
        stack.pop() if name is None else stack.append(name)
        if stack:
            spans.append((torch._C._autograd._get_sequence_nr(), stack[-1]))

    def check(node: Node, made: Any, given: Any) -> None:
        if not found and _state(made) != _FINITE and _state(given) == _FINITE:
            found.append(node)

    with rerun.running(lambda n, _: turn(n), lambda *_: turn(None), gradients=True) as run:
        outputs = [t for t in tensors_in(run()) if t.grad_fn is not None]
        nodes = walk(Edge(t.grad_fn, t.output_nr) for t in outputs)
        leaves = [leaf for leaf in map(leaf_of, nodes) if leaf is not None]
        hooks = [node.register_hook(partial(check, node)) for node in nodes]
        try:
            if leaves:
                seeds = [torch.randn_like(output) for output in outputs]
                torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
        finally:
            for hook in hooks:
                hook.remove()
    if not found:
        return None
    number = found[0]._sequence_nr()
    maker = next((name for start, name in reversed(spans) if start <= number), None)
    return origin("backward", maker, found[0].name())


def overwritten_shape(message: str) -> list[int] | None:
    shape = re.search(r"Tensor \[([\d, ]*)\]", message)
    return None if shape is None else [int(size) for size in re.findall(r"\d+", shape[1])]


def inplace_culprit(rerun: Rerun, shape: list[int] | None) -> dict[str, Any] | None:
    """The module in which a saved tensor changed, and the one that had saved it."""
    stack: list[str] = []
    kept: list[tuple[Tensor, int, str]] = []
    found: list[dict[str, Any]] = []

    def pack(tensor: Tensor) -> Tensor:
        if stack and shape in (None, list(tensor.shape)):
            kept.append((tensor.detach(), tensor._version, stack[-1]))
        return tensor.detach()

    def check() -> None:
        savers = (name for tensor, version, name in kept if tensor._version != version)
        if stack and not found and (saver := next(savers, None)) is not None:
            found.append({"module": stack[-1], "saved_by": saver})

    def enter(name: str, _arguments: Any) -> None:
        check()
        stack.append(name)

    def leave(_name: str, _result: Any) -> None:
        check()
        stack.pop()

    with (
        rerun.running(enter, leave, gradients=True) as run,
        torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor),
    ):
        run()
    if found:
        return found[0]
    return {"module": None, "saved_by": kept[-1][2]} if kept and shape is not None else None
