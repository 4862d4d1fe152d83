"""See the outermost calls of the model. No hook sits on its inner layers."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cockpit.capture.compiled import wrappers_of
from cockpit.capture.graph import Edge, Node, in_backward_pass
from cockpit.capture.hooks import Unseen
from cockpit.capture.module_state import ModuleState
from cockpit.capture.randomness import RandomState
from cockpit.capture.trees import tensors_in
from cockpit.checks.monitor.forward_hooks import Entering, Leaving
from cockpit.checks.monitor.subject import entrance, unwrapped

_CALLS_KEPT, _PARTS_KEPT = 2, 32
_EXTRA_LOOKS = 8


@dataclass(eq=False, slots=True)
class Pass:
    """One call, by reference."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    random: RandomState
    autocast: dict[str, torch.dtype | None]
    # The rest is for passes that are looked at.
    state: ModuleState | None = None
    in_eval: dict[str, str] | None = None


class Result(NamedTuple):
    """One of the tensors that a pass returned."""

    call: Pass
    position: int
    value: Tensor


def _remove(handles: list[Unseen]) -> None:
    while handles:
        handles.pop().remove()


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if type(child).forward is nn.Module.forward:
            yield from _callable_parts(child)
        elif not isinstance(child, torch.jit.ScriptModule):
            yield child


class ForwardWatcher:
    """Keeps the training passes since the last backward pass, and reports the others.

    Attributes:
        armed: The coming step will be looked at, so outputs are labelled in its graph.
        evaluating: Passes are not for training, whatever the gradient mode.
        usual: The last pass of the whole model that was looked at, without its arguments.
        latest: What differed in the last pass like it: arguments, keywords and random state.
        draws: Whether a pass was seen to draw random numbers.
    """

    def __init__(
        self,
        model: nn.Module,
        on_training: Callable[[Pass], None],
        on_evaluation: Callable[[Pass, bool], None],
    ) -> None:
        self.model = unwrapped(model)
        self.armed, self.evaluating = True, False
        self.usual: Pass | None = None
        self.latest: tuple[Any, Any, RandomState] | None = None
        self.draws = False
        self._passes: deque[Pass] = deque(maxlen=_PARTS_KEPT)
        self.devices: list[torch.device] = []
        self._kinds: list[str] = []
        self.find_devices()
        self._on_training, self._on_evaluation = on_training, on_evaluation
        self._key = object()
        self.open: nn.Module | None = None
        self._current: Pass | None = None
        self._trains = self.was_training = True
        self._extra_looks, self._searches = _EXTRA_LOOKS, 2
        self.first_part: nn.Module | None = None
        self._whole: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._handles: list[Unseen] = []
        self._part_handles: list[Unseen] = []
        for handles in (self._handles, self._part_handles):
            weakref.finalize(self, _remove, handles)
        if isinstance(self.model, torch.jit.ScriptModule):
            return
        self._watch_whole(door := entrance(model))
        driven_by_parts = type(door).forward is nn.Module.forward or hasattr(door, "training_step")
        if door is self.model and driven_by_parts:
            self._watch_parts()

    @property
    def passes(self) -> list[Pass]:
        if self.latest is None or self.usual is None:
            return list(self._passes)
        return [Pass(self.model, *self.latest, self.usual.autocast)]

    def let_go(self) -> None:
        self.latest = None
        self._passes.clear()

    def find_devices(self) -> None:
        self.devices = list({parameter.device for parameter in self.model.parameters()})
        kinds = {device.type for device in self.devices}
        self._kinds = [kind for kind in kinds if torch.amp.is_autocast_available(kind)]

    def batch_pass(self) -> Pass | None:
        """The pass that was given the step's batch."""
        return next((call for call in reversed(self.passes) if self.takes_batches(call)), None)

    def takes_batches(self, call: Pass) -> bool:
        return call.module is self.model or call.module is self.first_part

    def take_results(self, nodes: list[Node]) -> dict[Edge, Result]:
        """The outputs in a graph. Their labels go, since the user may keep that graph."""
        labels = ((node, node.metadata.pop(self._key, {})) for node in nodes)
        return {Edge(node, slot): found for node, label in labels for slot, found in label.items()}

    def search(self, compiled: bool) -> None:
        """No call was seen: it went to a compiled wrapper, or straight to the model's parts."""
        if isinstance(self.model, torch.jit.ScriptModule) or self._part_handles:
            return
        if not compiled:
            self._watch_parts()
        elif self._searches:
            self._searches -= 1
            for wrapper in wrappers_of(self.model):
                self._watch_whole(wrapper)

    def close(self) -> None:
        self.let_go()
        self.usual = None
        _remove(self._handles)
        _remove(self._part_handles)

    def _watch_whole(self, module: nn.Module) -> None:
        if module not in self._whole:
            self._whole.add(module)
            self._handles += self._watch(module, self._before_whole)

    def _watch_parts(self) -> None:
        for part in set(_callable_parts(self.model)):
            self._part_handles += self._watch(part, self._before_part)

    def _watch(self, module: nn.Module, method: Callable[..., None]) -> list[Unseen]:
        before, after = Entering(module, method), Leaving(module, self._after)
        return [
            Unseen(module.register_forward_pre_hook(before, with_kwargs=True)),
            Unseen(module.register_forward_hook(after, prepend=True, always_call=True)),
        ]

    def _before_whole(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._begin(module, self.model, args, kwargs):
            if len(self._passes) > _CALLS_KEPT:
                self._passes.popleft()
            if self._part_handles and module is self.model:
                _remove(self._part_handles)

    def _before_part(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        part = unwrapped(module)
        if self._begin(module, part, args, kwargs) and self.first_part is None:
            self.first_part = part

    def _begin(self, hooked: nn.Module, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """Returns whether this is an outermost pass for training."""
        # A KeyboardInterrupt skips the hook that closes a call, so the same module reopens it.
        if (self.open is not None and self.open is not hooked) or in_backward_pass():
            return False
        autocast = {
            kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            for kind in self._kinds
        }
        call = Pass(module, args, kwargs, RandomState(self.devices, torch_only=True), autocast)
        self.open, self._current = hooked, call
        self._trains = torch.is_grad_enabled() and not self.evaluating
        if not self._trains:
            self._on_evaluation(call, False)
            return False
        if self.was_training is not self.model.training:
            self.was_training = self.model.training
            if self._extra_looks and not self.was_training:
                self.armed, self._extra_looks = True, self._extra_looks - 1
        self.latest = None
        self._passes.append(call)
        if self.armed:
            self._on_training(call)
        return True

    def _after(self, module: nn.Module, _args: Any, result: Any) -> None:
        call = self._current
        if module is not self.open or call is None:
            return
        self.open = self._current = None
        if not self._trains:
            self._on_evaluation(call, True)
        elif self.armed:
            self.draws |= not call.random.matches(RandomState(self.devices, torch_only=True))
            if module is self.model:
                self.usual = Pass(module, (), {}, call.random, call.autocast)
            for position, tensor in enumerate(tensors_in(result)):
                node: Node = tensor.grad_fn
                if node is not None:
                    label = node.metadata.setdefault(self._key, {})
                    label.setdefault(tensor.output_nr, Result(call, position, tensor.detach()))
