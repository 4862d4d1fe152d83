"""A copy of the model that can be trained and thrown away.

Each module's `__dict__` is swapped for a copy with weights of its own. A deep copy would leave the
model's lambdas, and a loss that closes over it, pointing at the user's weights.
"""

import copy
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from cockpit.capture.hooks import Hook
from cockpit.capture.module_state import without_global_hooks
from cockpit.capture.trees import map_tensors
from cockpit.checks.preflight.reach import is_a, reachable
from cockpit.checks.preflight.snapshot import Snapshot
from cockpit.errors import Skip

# Frozen weights are copied up to this many, since a momentum encoder changes them in `forward`.
_FROZEN_COPIED = 2**28
_CONTAINERS = (dict, OrderedDict, list, tuple, deque)


class Original:
    """The user's model and loss, from which twins are made.

    Attributes:
        loose: Trainable tensors that the loss reaches past the modules, such as through a closure.
    """

    def __init__(self, model: nn.Module, lossfunc: Any) -> None:
        self.model, self.lossfunc = model, lossfunc
        objects = reachable([model, lossfunc])
        self.modules = [value for value in objects if is_a(value, nn.Module)]
        self.tensors = [value for value in objects if is_a(value, Tensor)]
        self.loose: list[Tensor] = []
        self._snapshot = Snapshot(objects)

    @contextmanager
    def twin(self) -> Iterator["Twin"]:
        """Every twin starts from the same weights and the same random state."""
        if any(hasattr(t, "device_mesh") or hasattr(t, "_is_flat_param") for t in self.tensors):
            raise Skip("the model is sharded; run preflight before sharding it")
        with ExitStack() as stack:
            stack.enter_context(self._snapshot.restored_afterwards())
            stack.enter_context(without_global_hooks())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.callback(torch.clear_autocast_cache)
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            # In case a later batch takes a path to them that the first did not.
            for tensor in (*self.tensors, *self.loose):
                if tensor.requires_grad and tensor.is_leaf and not is_lazy(tensor):
                    stack.callback(setattr, tensor, "grad", tensor.grad)
                    tensor.grad = None
            twin = Twin(self)
            for module, state in twin.states():
                stack.callback(object.__setattr__, module, "__dict__", vars(module))
                object.__setattr__(module, "__dict__", state)
            yield twin


class Twin:
    """The model and the loss while their state is a copy.

    Attributes:
        copies: What takes the place of each of the user's tensors and modules, by `id`.
    """

    def __init__(self, original: Original) -> None:
        self._original = original
        frozen = [t for t in original.tensors if not (t.requires_grad or is_lazy(t))]
        self._shares_frozen = sum(tensor.numel() for tensor in frozen) > _FROZEN_COPIED
        self.copies: dict[int, Any] = {}
        for module in original.modules:
            if id(module) not in self.copies:
                self._admit(module)
        self._loose = {id(tensor): self.stand_in(tensor) for tensor in original.loose}
        self.model: nn.Module = self.copies[id(original.model)]
        self.lossfunc = self.copies.get(id(original.lossfunc), original.lossfunc)

    def stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.copies:
            self.copies[id(tensor)] = self._clone(tensor)
        return self.copies[id(tensor)]

    def redirected(self) -> Any:
        """A context in which operations on loose tensors use their stand-ins."""
        return _Redirect(self._loose) if self._loose else ExitStack()

    def states(self) -> list[tuple[nn.Module, dict[str, Any]]]:
        swapped = (m for m in self._original.modules if self.copies[id(m)] is m)
        return [(module, self._state(module)) for module in swapped]

    def _admit(self, module: nn.Module) -> None:
        """A scripted module keeps its state elsewhere, and a lazy one changes its class."""
        if not isinstance(module, (torch.jit.ScriptModule, LazyModuleMixin)):
            self.copies[id(module)] = module
            return
        twin = copy.deepcopy(module)
        self.copies.update(zip(map(id, module.modules()), twin.modules(), strict=True))
        for theirs, ours in zip(module.parameters(), twin.parameters(), strict=True):
            if not is_lazy(ours):  # TorchScript's copies are still attached to their originals.
                ours.detach_().requires_grad_(theirs.requires_grad).grad = None
            self.copies[id(theirs)] = ours

    def _clone(self, tensor: Tensor) -> Tensor:
        is_weight = isinstance(tensor, nn.Parameter)
        if is_weight and not tensor.requires_grad:
            is_quantised = type(tensor) is not nn.Parameter
            if self._shares_frozen or is_quantised:
                return tensor
        if not is_weight:
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        twin = copy.deepcopy(tensor)
        vars(twin).update(vars(tensor))
        return twin

    def _copied(self, value: Any, depth: int = 3) -> Any:
        if is_a(value, Tensor):
            return self.stand_in(value)
        if type(value) not in _CONTAINERS or depth == 0:
            return self.copies.get(id(value), value)
        if isinstance(value, dict):
            kept = ((key, item) for key, item in value.items() if not is_a(item, Hook))
            return type(value)((key, self._copied(item, depth - 1)) for key, item in kept)
        items = [self._copied(item, depth - 1) for item in value]
        return deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items)

    def _state(self, module: nn.Module) -> dict[str, Any]:
        state = {name: self._copied(value) for name, value in vars(module).items()}
        state.pop("_compiled_call_impl", None)
        # A twin talks to no other rank, so that one rank can run preflight alone.
        if isinstance(module, nn.SyncBatchNorm):
            state["forward"] = partial(_BatchNorm.forward, module)
        elif isinstance(module, nn.parallel.DistributedDataParallel):
            state["forward"] = module.module.__call__
        return state


class _Redirect(TorchFunctionMode):
    def __init__(self, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_tensors((args, kwargs or {}), lambda t: self._stand_ins.get(id(t), t))
        return func(*args, **kwargs)


def leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass would write."""
    seen, pending, leaves = set(), [loss.grad_fn], []
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
            if hasattr(node, "variable"):
                leaves.append(node.variable)
    return leaves
