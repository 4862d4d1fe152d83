"""Hooks that neither follow a module into copies and files, nor come after the user's own."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from cockpit.capture.reachable import FORWARD_HOOKS


class Hook:
    """Calls a method for one module, and keeps neither of them alive."""

    def __init__(self, module: nn.Module, method: Callable[..., None]) -> None:
        self._module = weakref.ref(module)
        self._method = weakref.WeakMethod(method)

    def __call__(self, module: nn.Module, *args: Any) -> None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return
        method = self._method()
        # Shallow copies, such as DataParallel's replicas, share their hooks with the original.
        if method is not None and module is self._module():
            method(module, *args)


def _without_our_hooks(hooks: "weakref.ref[Any]", _protocol: int) -> tuple[Any, ...]:
    kept = ((key, hook) for key, hook in (hooks() or {}).items() if not isinstance(hook, Hook))
    return OrderedDict, (), None, None, kept


class Unseen:
    """A registered `Hook` that `deepcopy` and `pickle` leave out.

    So an EMA copy stays silent, and a saved model loads where Cockpit is not installed.
    """

    def __init__(self, handle: RemovableHandle) -> None:
        self._handle = handle
        hooks = handle.hooks_dict_ref
        vars(hooks())["__reduce_ex__"] = partial(_without_our_hooks, hooks)

    def remove(self) -> None:
        self._handle.remove()
        hooks = self._handle.hooks_dict_ref()
        if hooks is not None and not any(isinstance(hook, Hook) for hook in hooks.values()):
            vars(hooks).pop("__reduce_ex__", None)


@contextmanager
def hooks_hidden(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Inside, the modules have only the user's own forward hooks."""
    with ExitStack() as stack:
        for state, name in product(map(vars, modules), FORWARD_HOOKS):
            own = OrderedDict((k, h) for k, h in state[name].items() if not isinstance(h, Hook))
            if len(own) < len(state[name]):
                stack.callback(state.__setitem__, name, state[name])
                state[name] = own
        yield


@contextmanager
def hook_first(parameter: Tensor, hook: Any) -> Iterator[None]:
    """Ahead of the user's own hooks, which may clip the gradient."""
    with parameter.register_hook(hook) as handle:
        hooks: Any = parameter._backward_hooks
        for key in [key for key in hooks if key != handle.id]:
            hooks[key] = hooks.pop(key)
        yield
