"""Run a forward pass again, module by module, so that nothing is left of it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from cockpit.capture.calls import Call, autocast
from cockpit.capture.sandbox import Sandbox, around_modules, is_sandboxed
from cockpit.capture.snapshot import StandIns
from cockpit.capture.trees import map_tensors, named_tensors, tensors_in
from cockpit.capture.wrappers import module_names, unwrap
from cockpit.errors import Skip

Loss = Callable[[Any], Tensor]
WHOLE_WEIGHTS = ContextVar[Callable[[StandIns], StandIns]]("whole weights", default=dict)
"""Adds to some stand-ins those that a sharded model needs for its weights."""


class ModuleListener(Protocol):
    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None: ...
    def returned(self, output: Any) -> None: ...
    def leave(self) -> None: ...


class ModuleStack:
    """A listener that knows which modules are running, and which have run, in their order."""

    def __init__(self) -> None:
        self.running: list[str] = []
        self.ran: dict[str, int] = {}

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.running.append(name)
        self.ran.setdefault(name, len(self.ran))

    def returned(self, output: Any) -> None: ...

    def leave(self) -> None:
        self.running.pop()


def listening(
    listener: ModuleListener | None, names: dict[nn.Module, str]
) -> AbstractContextManager[None]:
    """The listener hears of each module's call. One that raises is left without returning."""

    def listen(call: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if listener is None or module not in names:
            return call(module, *args, **kwargs)
        listener.enter(names[module], module, args, kwargs)
        try:
            listener.returned(output := call(module, *args, **kwargs))
            return output
        finally:
            listener.leave()

    return around_modules(listen)


@dataclass(frozen=True)
class Rerun:
    """A module on stand-in weights, with a copy of its batch."""

    model: nn.Module
    names: dict[nn.Module, str]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: dict[str, torch.dtype | None]

    def call(self, listener: ModuleListener | None = None) -> Any:
        with listening(listener, self.names), autocast(self.autocast):
            return self.model(*self.args, **self.kwargs)

    def switch_to_eval(self) -> None:
        """Without calling `train`, which a model may override to merge its weights."""
        for module in module_names(self.model):
            if not is_sandboxed(module):
                raise Skip("a part of the model is scripted, or in use by another thread")
            vars(module)["training"] = False

    def parameters(self) -> dict[str, nn.Parameter]:
        found: dict[int, tuple[str, nn.Parameter]] = {}
        for module in module_names(self.model):
            for path, parameter in module.named_parameters(
                self.names.get(module, ""), recurse=False
            ):
                found.setdefault(id(parameter), (path, parameter))
        return dict(found.values())

    def gradients(self, loss: Tensor) -> dict[str, Tensor | None]:
        """Of each trainable parameter. A graph of the user's that the loss reaches is kept."""
        trainable = {
            n: p for n, p in self.parameters().items() if p.requires_grad and not is_lazy(p)
        }
        if not (trainable and loss.requires_grad):
            return dict.fromkeys(trainable)
        with torch.autograd.set_multithreading_enabled(False):  # the sandbox is this thread's
            found = torch.autograd.grad(
                loss, list(trainable.values()), retain_graph=True, allow_unused=True
            )
        return dict(zip(trainable, found, strict=True))


def _own_copy(tensor: Tensor, needs_gradient: bool) -> Tensor:
    return tensor.detach().clone().requires_grad_(needs_gradient).clone()


@contextmanager
def rerun(
    model: nn.Module, call: Call, stand_ins: StandIns | None = None, *, on_request: bool = False
) -> Iterator[Rerun]:
    """A recorded call of the model, or of a part of it. The model itself has the name ""."""
    options = {"user_hooks": on_request, "on_request": on_request}
    stand_ins = WHOLE_WEIGHTS.get()(stand_ins or {})
    with Sandbox(call.preserve(), stand_ins, call.random, **options) as sandbox:
        edges = iter(call.edges)
        args, kwargs = map_tensors(
            sandbox.copies(call.arguments), lambda t: _own_copy(t, next(edges, None) is not None)
        )
        names = module_names(sandbox.copies(model))
        yield Rerun(sandbox.copies(call.module), names, args, kwargs, call.autocast)


def checked_model(model: Any) -> nn.Module:
    """Without its wrappers, since DistributedDataParallel's call would wait for other ranks."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, got {type(model).__name__}")
    return unwrap(model)


def call_of(model: nn.Module, args: Any, kwargs: Any, *code: Any) -> Call:
    """The call that `model(*args, **kwargs)` would be now. `code` is to run beside it."""
    tensors = (*model.parameters(), *model.buffers(), *tensors_in((args, kwargs)))
    devices = list({tensor.device for tensor in tensors})
    call = Call(model, model, (tuple(args), dict(kwargs)), devices, foreseen=False)
    call.preserve(*module_names(model), *code, hooks=True)
    return call


def rehearsal(model: Any, args: Any, kwargs: Any, *code: Any) -> Any:
    """A `rerun` of a call that the user asks for, and has not made."""
    model = checked_model(model)
    return rerun(model, call_of(model, args, kwargs, *code), on_request=True)


def checked_loss(loss: Any) -> Loss | None:
    if loss is not None and (
        not callable(loss) or type(loss).__module__ == "torch.nn.modules.loss"
    ):
        raise TypeError(
            "loss= takes a function of the model's output alone, such as "
            f"`lambda output: lossfunc(output, y)`, got {type(loss).__name__}"
        )
    return loss


def loss_of(output: Any, loss: Loss | None) -> Tensor | None:
    """By the user's function. Else the output's `loss` field, or the output if it is a scalar."""
    if loss is not None:
        value = loss(output)
        if not (isinstance(value, Tensor) and value.numel() == 1):
            got = (
                f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            )
            raise TypeError(f"loss= must return a tensor of one value, got {got}")
        return value
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    return own if isinstance(own, Tensor) and own.ndim == 0 else None


def sum_of(output: Any) -> Tensor:
    """In float32, so that the sum of a half-precision output does not overflow."""
    total = torch.zeros((), device="cpu")
    for _, tensor in named_tensors(output):
        if tensor.requires_grad:
            if tensor.is_nested:
                tensor = torch.cat([part.flatten() for part in tensor.unbind()])
            dense = tensor.to_dense()
            total = (
                total
                + (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense)
                .float()
                .sum()
            )
    return total
