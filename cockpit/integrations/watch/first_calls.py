"""Find a model ahead of its first forward pass, so that its first step is seen whole."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from cockpit.capture.hooks import Hook
from cockpit.capture.wrappers import parameters_of
from cockpit.threads import patched

# An optimizer whose model is not called within so many calls of modules is not waited for.
_MOST_CALLS = 100_000


def _is_new(optimizer: Optimizer) -> bool:
    return all(weight.grad is None for weight in parameters_of([optimizer]))


class FirstCalls:
    """Sees the calls of modules from the making of an optimizer to its model's first call.

    The compiler would trace that, so `torch.compile` ends it for good. Models are then found at
    their first backward pass.

    Args:
        found: Gets the trainable weights of a module that is about to be called for training.
    """

    def __init__(self, found: Callable[[dict[Any, None]], None]) -> None:
        self._found, self._calls = found, 0
        self._waiting, self._passed = weakref.WeakSet[Optimizer](), weakref.WeakSet[nn.Module]()
        self._installed, self._armed = ExitStack(), ExitStack()
        self._is_closed = False
        self._installed.enter_context(patched(Optimizer, "__init__", self._made, everywhere=True))
        self._installed.enter_context(patched(torch, "compile", self._compile, everywhere=True))

    def expect(self, optimizers: Iterable[Optimizer]) -> None:
        self._waiting.update(optimizers)
        # Beside a new one, those that have trained are taken to be done, as an earlier cell's are.
        if new := list(filter(_is_new, self._waiting)):
            self._waiting &= new
        self._passed.clear()
        self._calls = 0
        self._armed.close()
        if self._waiting and not self._is_closed:
            self._armed.enter_context(patched(nn.Module, "_call_impl", self._call, everywhere=True))

    def met(self, weights: Iterable[Any]) -> None:
        """Nothing that holds one of these is waited for any more."""
        known = set(weights)
        self._waiting -= {o for o in self._waiting if not known.isdisjoint(parameters_of([o]))}
        if not self._waiting:
            self._armed.close()

    def close(self) -> None:
        self._is_closed = True
        self._armed.close()
        self._installed.close()

    def _made(self, make: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        if any(isinstance(weight, nn.Parameter) for weight in parameters_of([optimizer])):
            self.expect([optimizer])

    def _compile(self, compile_it: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.close()
        return compile_it(*args, **kwargs)

    def _call(
        self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not torch.compiler.is_compiling():
            self._calls += 1
            if self._calls > _MOST_CALLS:
                self._give_up()
            elif torch.is_grad_enabled() and module.training and module not in self._passed:
                self._look_at(module)
        return call(module, *args, **kwargs)

    def _look_at(self, module: nn.Module) -> None:
        self._passed.add(module)
        weights = dict.fromkeys(weight for weight in module.parameters() if weight.requires_grad)
        is_in_it = [not weights.keys().isdisjoint(parameters_of([o])) for o in self._waiting]
        if any(is_in_it):
            self._give_up()
            hooks = (hook for part in module.modules() for hook in part._forward_hooks.values())
            has_a_cockpit = any(isinstance(hook, Hook) for hook in hooks)
            # Only a backward pass tells whether another optimizer's model trains on the same loss.
            if all(is_in_it) and not has_a_cockpit:
                self._found(weights)

    def _give_up(self) -> None:
        self._waiting.clear()
        self._armed.close()
