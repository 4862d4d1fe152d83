"""The hooks of a `ForwardWatcher`, with a short cut for passes that are like the last."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from cockpit.capture.hooks import Hook
from cockpit.capture.randomness import RandomState


class Entering(Hook):
    """An ordinary step runs on cold caches, where each Python call costs microseconds."""

    def __init__(self, module: nn.Module, method: Any) -> None:
        super().__init__(module, method)
        self._watcher = weakref.ref(method.__self__)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling() or (watcher := self._watcher()) is None:
            return
        like = watcher.usual
        if (
            like is not None
            and not (watcher.armed or watcher.evaluating)
            and like.module is module
            and module.training is watcher.was_training
            and torch.is_grad_enabled()
        ):
            random = RandomState(watcher.devices, torch_only=True) if watcher.draws else like.random
            watcher.latest = args, kwargs, random
        else:
            super().__call__(module, args, kwargs)


class Leaving(Entering):
    def __call__(self, module: nn.Module, args: Any, result: Any) -> None:
        if not is_dynamo_compiling() and (watcher := self._watcher()) and watcher.open is module:
            Hook.__call__(self, module, args, result)
