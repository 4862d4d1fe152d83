"""A recorded call of the model, or of one of its parts."""

import copy
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cockpit.capture.graph import Edge, Node, edge_of
from cockpit.capture.snapshot import Snapshot
from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.errors import Skip
from cockpit.limits import Limits
from cockpit.randomness import RandomState
from cockpit.threads import other_threads


def autocast_dtypes(devices: Sequence[torch.device]) -> dict[str, torch.dtype | None]:
    """Per device type, the dtype of the active autocast, or None."""
    return {
        kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        for kind in _autocast_kinds(*devices)
    }


@cache
def _autocast_kinds(*devices: torch.device) -> set[str]:
    return set(filter(torch.amp.is_autocast_available, (device.type for device in devices)))


@contextmanager
def autocast(dtypes: dict[str, torch.dtype | None]) -> Iterator[None]:
    with ExitStack() as stack:
        for kind, dtype in dtypes.items():
            stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
        yield


class Deferral:
    """Puts snapshots off until a replay asks for one, as long as that makes no difference.

    The search for state can cost as much as a forward pass, and most steps replay nothing.

    Attributes:
        is_asked: The last step wanted a snapshot, or the next one will.
    """

    def __init__(self) -> None:
        self.is_asked = self._is_harmless = False
        self._calls: weakref.WeakSet[Call] = weakref.WeakSet()

    def applies_to(self, call: "Call") -> bool:
        self._calls.add(call)
        # Beside other threads, only a snapshot from before shows what the call changes.
        return self._is_harmless and not self.is_asked and not other_threads()

    def end_step(self) -> None:
        """Before the step's replays: would a snapshot be the same now as it was at each call?"""
        if calls := self._calls and list(self._calls):
            states = (call.state for call in calls if not call.is_deferred)
            self._is_harmless = not self.is_asked and all(s and s.is_current() for s in states)
            self.is_asked, self._calls = False, weakref.WeakSet()


class Call:
    """What it takes to run a forward pass again.

    Args:
        function: What was called.
        module: The module whose state the function reads.
        arguments: Its positional and keyword arguments.
        devices: Where it may draw random numbers.
        foreseen: Copy inputs and state now. Otherwise only references are kept, which
            costs next to nothing and is enough unless the forward pass changes either.
        room: The bytes that those copies may plan with.
        deferral: May put off the copy of the state, for a call that is foreseen.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        module: nn.Module,
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        devices: Sequence[torch.device],
        *,
        foreseen: bool,
        room: float = math.inf,
        deferral: Deferral | None = None,
    ) -> None:
        self.function, self.module, self._room = function, module, room
        self.order: int = torch._C._autograd._get_sequence_nr()
        self.random = RandomState(devices, torch_only=not foreseen)
        self.autocast = autocast_dtypes(devices)
        self.edges: list[Edge | None] = []
        self.first_size = 0  # the elements of the first tensor
        self.source: weakref.ref[Tensor] | None = None  # that tensor, or what it is a view of
        args, kwargs = arguments
        self._is_flat = not kwargs and all(map(torch.is_tensor, args))
        if self._is_flat:  # the same, at a fraction of the cost that every step pays
            self.arguments: Any = tuple(map(self._detach, args)), {}
        else:
            self.arguments = map_tensors(arguments, self._detach)
        self.state: Snapshot | None = None
        # Compiled kernels, cuDNN's RNNs and lazy initialisation draw other numbers than a replay.
        self.draws_differently = False
        self._deferral = deferral if foreseen else None
        self.is_deferred = self._deferral is not None and self._deferral.applies_to(self)
        if self.is_deferred:
            self.arguments = map_tensors(self.arguments, Tensor.clone)
        elif foreseen:
            with suppress(Skip):  # It is raised again where it can be reported.
                self.expect_a_replay()

    def _detach(self, tensor: Tensor) -> Tensor:
        if not self.edges:
            self.first_size, base = tensor.numel(), tensor._base
            self.source = weakref.ref(tensor if base is None else base)
        self.edges.append(edge_of(tensor) if tensor.requires_grad else None)
        return tensor.detach()

    @classmethod
    def from_checkpoint(
        cls, node: Node, model: nn.Module, devices: Sequence[torch.device]
    ) -> "Call":
        """A reentrant checkpoint hides its graph, but its node holds all that a call does."""
        saved = iter(node.saved_tensors)
        args = [next(saved) if i in node.tensor_indices else x for i, x in enumerate(node.inputs)]
        call = cls(node.run_function, model, (tuple(args), {}), devices, foreseen=True)
        call.order = node._sequence_nr()
        if node.preserve_rng_state:
            call.random.cpu = node.fwd_cpu_state
            if node.had_device_in_fwd:
                for index, state in zip(node.fwd_devices, node.fwd_device_states, strict=True):
                    call.random.accelerators[torch.device(node.device_type, index)] = state
        settings = {node.device_type: node.device_autocast_kwargs, "cpu": node.cpu_autocast_kwargs}
        call.autocast = {k: s["dtype"] if s["enabled"] else None for k, s in settings.items() if s}
        return call

    def without_state(self) -> "Call":
        """The same call on the program as it is when that is run, holding no graph."""
        call = copy.copy(self)
        call.state = call._deferral = None
        call.edges = [None] * len(self.edges)
        return call

    def expect_a_replay(self) -> None:
        if not self.is_deferred:
            self._snapshot()

    def preserve(self, *others: Any, hooks: bool = False) -> Snapshot:
        """Make the call independent of what the user does next. `others` is more code to run."""
        if self._deferral is not None:
            self._deferral.is_asked = True
        return self._snapshot(*others, hooks=hooks)

    def _snapshot(self, *others: Any, hooks: bool = False) -> Snapshot:
        if self.state is None:
            self.arguments = map_tensors(self.arguments, Tensor.clone)
            roots = [self.function, self.module, self.arguments, *others]
            own = list(map(id, tensors_in(self.arguments)))
            with Limits(room=self._room).applied():
                self.state = Snapshot(roots, hooks=hooks, without=own)
        return self.state

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        args, kwargs = self.arguments
        return [
            tuple(t.shape)
            for t in (args if self._is_flat else tensors_in((args, kwargs)))
            if t.ndim
        ]


class Output(NamedTuple):
    """One tensor among those that a call returned."""

    call: Call
    position: int
    shape: tuple[int, ...]
    # The loss got a copy of it, made by DistributedDataParallel.
    copied: bool = False

    @property
    def order(self) -> int:
        return self.call.order


class LossCall(NamedTuple):
    """A call of the user's loss module. Its arguments are still part of their graph."""

    module: nn.Module
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    value: Tensor
    autocast: dict[str, torch.dtype | None]
    state: Snapshot | None  # from before the call


class Label:
    """What a graph's node is known to be. It lives on the node, and so dies with the graph."""

    def __init__(self) -> None:
        self.outputs: dict[int, Output] = {}
        self.loss: LossCall | None = None
        # The tensors themselves, by slot, if somebody asked for them.
        self.values: dict[int, Tensor] = {}


def output_edge(tensor: Tensor) -> Edge:
    return Edge(tensor.grad_fn, tensor.output_nr)
