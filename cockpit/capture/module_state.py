"""Run the user's modules on a throwaway copy of their state.

A module *is* its `__dict__`. Swapping that for a copy gives a twin that lambdas, bound methods and
closures reach too, which a deep copy would not, and nothing that a replay changes survives it.
"""

import copy
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.utils.prune import BasePruningMethod
from torch.utils import checkpoint

from cockpit.capture.hooks import Hook
from cockpit.capture.randomness import OwnGenerators

_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
_CONTAINERS = (OrderedDict, dict, list, set, deque)
_REGISTRIES = frozenset({"_modules", "_parameters", "_buffers"})
_LONGEST_COPIED = 64
# Frozen weights are copied up to this many, since a momentum encoder changes them in `forward`.
_FROZEN_COPIED = 2**26
_IMMUTABLE = frozenset({bool, int, float, str, tuple, type(None)})
_PLAIN = _IMMUTABLE | set(_CONTAINERS)

# The id of a user's parameter, and the tensor that takes its place.
StandIns = Mapping[int, Tensor]


def _copied(value: Any, stand_ins: StandIns, depth: int = 2) -> Any:
    """A copy that a forward pass may change. Objects of the user's own classes are shared."""
    if isinstance(value, _CONTAINERS):
        if not value and type(value) in _CONTAINERS:
            return type(value)() if type(value) is not deque else value.copy()
        twin = copy.copy(value)
        # A long container is a history or a table: a forward pass adds to it, at most.
        looks_inside = depth > 0 and len(value) <= _LONGEST_COPIED
        if isinstance(twin, (dict, list)):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if looks_inside or id(item) in stand_ins:
                    found = _copied(item, stand_ins, depth - 1)
                    if found is not item:
                        twin[key] = found
        return twin
    if isinstance(value, Tensor):
        if id(value) in stand_ins or isinstance(value, nn.Parameter):
            return stand_ins.get(id(value), value)
        return value if nn.parameter.is_lazy(value) else value.detach().clone()
    return value


def _copy_state(state: dict[str, Any], stand_ins: StandIns) -> dict[str, Any]:
    twin = {
        name: value if type(value) in _IMMUTABLE else _copied(value, stand_ins)
        for name, value in state.items()
        if name not in _REGISTRIES
    }
    twin["_modules"] = dict(state["_modules"])
    for name in ("_parameters", "_buffers"):
        twin[name] = {key: _copied(tensor, stand_ins) for key, tensor in state[name].items()}
    return twin


def _within_reach(modules: list[nn.Module]) -> Iterator[Any]:
    """The modules' attributes, and the globals that their `forward` methods name."""
    for module in modules:
        yield from (value for value in vars(module).values() if type(value) not in _PLAIN)
    for kind in {type(module) for module in modules}:
        if isinstance(forward := vars(kind).get("forward"), FunctionType):
            yield from map(forward.__globals__.get, forward.__code__.co_names)


def _is_part_of_the_layer(hook: Any) -> bool:
    """Pruning and the older weight and spectral norms compute their weight in a hook."""
    return type(hook).__module__.startswith("torch.nn.utils") or isinstance(hook, BasePruningMethod)


class ModuleState:
    """The modes, buffers and attributes of a module and its children at one moment."""

    def __init__(self, root: nn.Module, arguments: Iterable[Any] = ()) -> None:
        self._states = {module: _copy_state(vars(module), {}) for module in root.modules()}
        frozen = [p for p in root.parameters() if not (p.requires_grad or nn.parameter.is_lazy(p))]
        small = sum(p.numel() for p in frozen) <= _FROZEN_COPIED
        self._frozen = {id(p): p.detach().clone() for p in frozen if small}
        self._generators = OwnGenerators([*arguments, *_within_reach(list(self._states))])

    @property
    def modules(self) -> list[nn.Module]:
        return list(self._states)

    @contextmanager
    def applied(self, stand_ins: StandIns, *, user_hooks: bool = False) -> Iterator[None]:
        """Inside, the modules have this state, the stand-in weights and no hooks of the user's."""
        frozen = {key: nn.Parameter(p.clone(), False) for key, p in self._frozen.items()}
        stand_ins = {**stand_ins, **frozen}
        originals = {module: vars(module) for module in self._states}
        try:
            for module, saved in self._states.items():
                state = _copy_state(saved, stand_ins)
                _disarm(module, state, user_hooks)
                object.__setattr__(module, "__dict__", state)
            with self._generators.rewound():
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
