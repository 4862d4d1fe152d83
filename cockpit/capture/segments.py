"""Keep the user's checkpointing in a replay for second derivatives."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture import recompute
from cockpit.capture.calls import autocast, autocast_dtypes
from cockpit.capture.graph import Edge, edge_of, inputs_of, leaf_of, walk
from cockpit.capture.reachable import is_a
from cockpit.capture.recompute import Part, Recomputed
from cockpit.capture.sandbox import Sandbox
from cockpit.capture.snapshot import Snapshot
from cockpit.capture.trees import map_tensors, tensors_in

Running = Callable[[Sandbox], AbstractContextManager[Any]]


def is_worth_it(module: nn.Module, arguments: Any) -> bool:
    """A single layer saves its input anyway, and a small call saves less than it would cost."""
    size = sum(tensor.numel() for tensor in tensors_in(arguments))
    return bool(module._modules) and size > recompute.LARGE // 128


class Segment:
    """One call of a module inside a checkpoint, and what it takes to run it again.

    The graph refers to it weakly, since what it holds may lead back to the graph.

    Args:
        sandbox: The one in which it is called now.
        running: Enters a later sandbox as the replay entered that one.
    """

    def __init__(self, module: nn.Module, arguments: Any, sandbox: Sandbox, running: Running):
        self._module, self._arguments, self._running = module, arguments, running
        self._state = Snapshot([module, arguments], room=0)
        self._random = sandbox.random_state()
        self._autocast = autocast_dtypes(sandbox.devices)
        tensors = (leaf for leaf in self._state.leaves.values() if is_a(leaf, Tensor))
        self._known = {edge_of(tensor): tensor for tensor in tensors if tensor.requires_grad}
        self._start = torch._C._autograd._get_sequence_nr()
        self._inputs: list[Tensor] = []

    def without_its_graph(self, result: Any) -> Any:
        """The call's result. It stays as it is if it depends on a tensor that was not foreseen."""
        self._state.note_changes()
        outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
        tops = list(map(edge_of, outputs))
        below = (edge for node in walk(tops, self._is_older) for edge in inputs_of(node))
        ends = dict.fromkeys(filter(self._is_older, (*tops, *below)))
        if not ends or not ends.keys() <= self._known.keys():
            return result
        self._inputs = [self._known[edge] for edge in ends]
        part = Part(partial(_again, weakref.ref(self)), [...] * len(ends), [...] * len(outputs))
        values = [output.detach().clone() for output in outputs]
        new = iter(Recomputed.apply([part], lambda: values, *self._inputs))
        self._differentiable = [tensor.requires_grad for tensor in tensors_in(result)]
        return map_tensors(result, lambda tensor: next(new) if tensor.requires_grad else tensor)

    def run(self, *inputs: Tensor) -> list[Tensor]:
        stand_ins = dict(zip(map(id, self._inputs), inputs, strict=True))
        sandbox = Sandbox(self._state, stand_ins, self._random)
        with self._running(sandbox), autocast(self._autocast):
            args, kwargs = sandbox.copies(self._arguments)
            result = tensors_in(self._module(*args, **kwargs))
        return [y for y, counts in zip(result, self._differentiable, strict=True) if counts]

    def _is_older(self, edge: Edge) -> bool:
        return leaf_of(edge.node) is not None or edge.node._sequence_nr() < self._start


def _again(segment: "weakref.ref[Any]", *inputs: Tensor) -> Any:
    return segment().run(*inputs)  # type: ignore[union-attr]
