"""A copy of the model that can be trained and thrown away."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from cockpit.capture.reachable import is_a
from cockpit.capture.sandbox import Sandbox
from cockpit.capture.sharding import is_flattened, is_spread
from cockpit.capture.snapshot import Copies, Snapshot
from cockpit.errors import Skip
from cockpit.randomness import RandomState


class Twin(NamedTuple):
    """The model and the loss inside a sandbox."""

    model: nn.Module
    lossfunc: Any
    copies: Copies


class Original:
    """The user's model and loss, from which twins are made."""

    def __init__(self, model: nn.Module, lossfunc: Any) -> None:
        self._model, self._lossfunc = model, lossfunc
        self._snapshot = Snapshot([model, lossfunc], hooks=True)
        self.tensors = [leaf for leaf in self._snapshot.leaves.values() if is_a(leaf, Tensor)]
        self._random = RandomState({t.device for t in self.tensors if not is_lazy(t)})

    @contextmanager
    def twin(self) -> Iterator[Twin]:
        """Every twin starts from the same weights and the same random state."""
        if any(map(is_spread, self.tensors)) or is_flattened(self._model):
            raise Skip("the model is sharded; run preflight before sharding it")
        options = {"user_hooks": True, "on_request": True, "trains": True}
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.callback(torch.clear_autocast_cache)
            copies = stack.enter_context(
                Sandbox(self._snapshot, None, self._random, **options)
            ).copies
            yield Twin(copies(self._model), copies(self._lossfunc), copies)
