"""See the tensors on which the user calls `backward`."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

BACKWARD_FUNCTIONS = (Tensor.backward, torch.autograd.backward)
Around = Callable[[Any, Any], AbstractContextManager[None]]


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value]


def differentiated(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """The scalar whose gradient a call of `backward` computes."""
    tensors = _as_list(args[0])
    seeds = kwargs.get("gradient", kwargs.get("grad_tensors"))
    seeds = [None] * len(tensors) if seeds is None else _as_list(seeds)
    with torch.enable_grad():
        scalars = [t if s is None else (t * s).sum() for t, s in zip(tensors, seeds, strict=True)]
        return sum(scalars[1:], scalars[0])


def _backward(around: Around, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with around(args, kwargs):
        return function(*args, **kwargs)


@cache
def _never_compiled() -> Callable[..., Any]:
    return torch.compiler.disable(_backward)


class BackwardWatcher(TorchFunctionMode):
    """Runs each backward pass, untouched, inside the context that `around` returns.

    It is active on steps that are not tracked too, since compiled code is specialised on it.
    """

    def __init__(self, around: Around | None) -> None:
        super().__init__()
        self._around = around
        self._backward = _never_compiled() if "torch._dynamo" in sys.modules else _backward

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func is Tensor.backward or func is torch.autograd.backward
        ) and self._around is not None:
            return self._backward(self._around, func, args, kwargs or {})
        return func(*args, **(kwargs or {}))
