"""Run the user's modules on a throwaway copy of their state.

A module *is* its `__dict__`. Swapping that for a copy gives a twin that lambdas, bound methods and
closures reach too, which a deep copy would not, and nothing that a replay changes survives it.
"""

import copy
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.utils.prune import BasePruningMethod
from torch.utils import checkpoint

from cockpit.capture.hooks import Hook

_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
_CONTAINERS = frozenset({dict, OrderedDict, list, set, deque})
_IMMUTABLE = frozenset({bool, int, float, str, tuple, type(None)})
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)

# The id of a user's parameter, and the tensor that takes its place.
StandIns = Mapping[int, Tensor]


def _copied(value: Any, stand_ins: StandIns) -> Any:
    """A copy that a forward pass may change. Objects of the user's own classes are shared."""
    kind = type(value)
    if kind in _CONTAINERS:
        if not value or kind in (set, deque):
            return value.copy()
        if kind is list:
            return [stand_ins.get(id(item), item) for item in value]
        return kind((key, stand_ins.get(id(item), item)) for key, item in value.items())
    if isinstance(value, Tensor):
        if id(value) in stand_ins or isinstance(value, nn.Parameter):
            return stand_ins.get(id(value), value)
        return value if nn.parameter.is_lazy(value) else value.detach().clone()
    return copy.deepcopy(value) if isinstance(value, _GENERATORS) else value


def _copy_state(state: dict[str, Any], stand_ins: StandIns) -> dict[str, Any]:
    twin = {
        name: value if type(value) in _IMMUTABLE else _copied(value, stand_ins)
        for name, value in state.items()
    }
    twin["_buffers"] = {name: _copied(b, stand_ins) for name, b in state["_buffers"].items()}
    return twin


def _is_part_of_the_layer(hook: Any) -> bool:
    """Pruning and the older weight and spectral norms compute their weight in a hook."""
    return type(hook).__module__.startswith("torch.nn.utils") or isinstance(hook, BasePruningMethod)


class ModuleState:
    """The modes, buffers and attributes of a module and its children at one moment."""

    def __init__(self, root: nn.Module) -> None:
        self._states = {module: _copy_state(vars(module), {}) for module in root.modules()}

    @property
    def modules(self) -> list[nn.Module]:
        return list(self._states)

    @contextmanager
    def applied(self, stand_ins: StandIns, *, user_hooks: bool = False) -> Iterator[None]:
        """Inside, the modules have this state, the stand-in weights and no hooks of the user's."""
        originals = {module: vars(module) for module in self._states}
        try:
            for module, saved in self._states.items():
                state = _copy_state(saved, stand_ins)
                _disarm(module, state, user_hooks)
                object.__setattr__(module, "__dict__", state)
            yield
        finally:
            for module, state in originals.items():
                object.__setattr__(module, "__dict__", state)


def _disarm(module: nn.Module, state: dict[str, Any], user_hooks: bool) -> None:
    for name in _FORWARD_HOOKS:
        state[name] = OrderedDict(
            (key, hook)
            for key, hook in state[name].items()
            if not isinstance(hook, Hook) and (user_hooks or _is_part_of_the_layer(hook))
        )
    for name in _BACKWARD_HOOKS:
        state[name] = OrderedDict()
    state["_is_full_backward_hook"] = None
    state.pop("_compiled_call_impl", None)
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        state["sparse"] = False  # same values, and a second derivative
    if isinstance(module, nn.RNNBase):
        state["forward"] = _unfused(type(module).forward.__get__(module))


def _unfused(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Fused recurrent kernels hide their matrix products and have no second derivative."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with (
            replaced(torch.backends.mkldnn, "enabled", False),
            replaced(torch.backends.cudnn, "enabled", False),
        ):
            return forward(*args, **kwargs)

    return run


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def without_global_hooks() -> Iterator[None]:
    """Those that are registered inside are gone afterwards."""
    with ExitStack() as stack:
        for name in (*_FORWARD_HOOKS, *_BACKWARD_HOOKS):
            stack.enter_context(replaced(torch_module, f"_global{name}", OrderedDict()))
        yield


class _RunDirectly:
    @staticmethod
    def apply(function: Callable[..., Any], _preserve_rng: bool, *args: Any) -> Any:
        return function(*args)


def _no_checkpoint(*_args: Any, **_kwargs: Any) -> Iterator[None]:
    yield


@contextmanager
def sandbox(state: ModuleState, stand_ins: StandIns, *, user_hooks: bool = False) -> Iterator[None]:
    """Run forward code eagerly, without checkpointing, and without a trace on any module."""
    with ExitStack() as stack:
        stack.enter_context(state.applied(stand_ins, user_hooks=user_hooks))
        guarded = set(state.modules)

        def guard_stranger(module: nn.Module, _args: Any) -> None:
            if module not in guarded and not isinstance(module, torch.jit.ScriptModule):
                guarded.update(module.modules())
                stack.enter_context(ModuleState(module).applied(stand_ins, user_hooks=user_hooks))

        stack.enter_context(without_global_hooks())
        torch_module.register_module_forward_pre_hook(guard_stranger)

        # A checkpoint would run the modules again in a backward pass, after their state is back.
        stack.enter_context(replaced(checkpoint, "CheckpointFunction", _RunDirectly))
        for name in list(vars(checkpoint)):
            if name.startswith("_checkpoint_without_reentrant_generator"):
                stack.enter_context(replaced(checkpoint, name, _no_checkpoint))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
