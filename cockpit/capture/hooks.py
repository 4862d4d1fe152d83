"""Module hooks that do not follow the module into copies and files."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn


class Hook:
    """Calls a method for one module, and keeps neither of them alive.

    It copies and pickles as a no-op from the standard library, so an EMA copy stays silent and a
    saved model loads where Cockpit is not installed.
    """

    def __init__(self, module: nn.Module, method: Callable[..., None]) -> None:
        self._module = weakref.ref(module)
        self._method = weakref.WeakMethod(method)

    def __call__(self, module: nn.Module, *args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        method = self._method()
        # Shallow copies, such as DataParallel's replicas, share their hooks with the original.
        if method is not None and module is self._module():
            method(module, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (nullcontext(), "__exit__")
