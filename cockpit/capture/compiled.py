"""Find the outside of a compiled model. Hooks on its inside are traced away."""

import gc
import sys
from collections.abc import Callable
from typing import Any, cast

from torch import nn

from cockpit.capture.hooks import Hook
from cockpit.ranks import without_ddp


def eager_module(model: nn.Module) -> nn.Module:
    """The module inside the wrappers of `torch.compile` and of DistributedDataParallel."""
    is_compiled = "_orig_mod" in model._modules
    inner = without_ddp(cast(nn.Module, model._orig_mod) if is_compiled else model)
    return model if inner is model else eager_module(inner)


def wrappers_of(model: nn.Module) -> list[nn.Module]:
    """The results of `torch.compile(model)`. The model itself does not know of them."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None:
        return []
    wrappers = gc.get_referrers(frames.OptimizedModule)
    return [w for w in wrappers if type(w) is frames.OptimizedModule and eager_module(w) is model]


class WatchedCompiledCall:
    """Takes the place of what `model.compile()` installs, which copies and pickles leave out."""

    def __init__(self, model: nn.Module, before: Hook, after: Hook) -> None:
        self._model, self._before, self._after = model, before, after
        self._compiled: Callable[..., Any] = vars(model)["_compiled_call_impl"]
        vars(model)["_compiled_call_impl"] = self

    @staticmethod
    def is_needed(model: nn.Module) -> bool:
        installed = vars(model).get("_compiled_call_impl")
        return installed is not None and not isinstance(installed, WatchedCompiledCall)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._before(self._model, args, kwargs)
        result = None
        try:
            result = self._compiled(*args, **kwargs)
            return result
        finally:
            self._after(self._model, args, result)

    def remove(self) -> None:
        if vars(self._model).get("_compiled_call_impl") is self:
            vars(self._model)["_compiled_call_impl"] = self._compiled
