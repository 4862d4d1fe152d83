"""Call the user's model so that nothing is left of the call."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from cockpit.capture.module_state import ModuleState, sandbox
from cockpit.capture.randomness import randomness_kept
from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.checks.contents import all_modules, named_tensors

# Weights are copied up to this many, since a forward pass may clip them in place.
_COPIED_WEIGHTS = 2**26

Loss = Callable[[Any], Tensor]


class Listener(Protocol):
    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None: ...
    def returned(self, output: Any) -> None: ...
    def leave(self) -> None: ...


def checked_model(model: Any) -> nn.Module:
    """Without the wrappers of `torch.compile` and DDP, whose call would wait for other ranks."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return checked_model(model.module)
    return checked_model(model._orig_mod) if hasattr(model, "_orig_mod") else model


@dataclass(frozen=True)
class Rehearsal:
    model: nn.Module
    names: dict[nn.Module, str]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def call(self, listener: Listener | None = None) -> Any:
        """The listener hears of each module's call. One that raises is left without returning."""
        if listener is None:
            return self.model(*self.args, **self.kwargs)

        def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
            listener.enter(self.names[module], module, args, kwargs)

        for module in self.names:
            if module is not self.model and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                module.register_forward_hook(lambda _module, _args, out: listener.returned(out))
                module.register_forward_hook(lambda *_: listener.leave(), always_call=True)
        enter(self.model, self.args, self.kwargs)
        try:
            listener.returned(output := self.call())
            return output
        finally:
            listener.leave()

    def parameters(self) -> dict[str, nn.Parameter]:
        found: dict[int, tuple[str, nn.Parameter]] = {}
        for module, name in self.names.items():
            for path, parameter in module.named_parameters(name, recurse=False):
                found.setdefault(id(parameter), (path, parameter))
        return dict(found.values())

    def gradients(self, loss: Tensor) -> dict[str, Tensor | None]:
        """Of each trainable parameter. A graph of the user's that the loss reaches is kept."""
        trainable = {
            n: p for n, p in self.parameters().items() if p.requires_grad and not is_lazy(p)
        }
        if not (trainable and loss.requires_grad):
            return dict.fromkeys(trainable)
        found = torch.autograd.grad(
            loss, list(trainable.values()), retain_graph=True, allow_unused=True
        )
        return dict(zip(trainable, found, strict=True))


def _stand_ins(modules: nn.ModuleList) -> dict[int, Tensor]:
    small = sum(p.numel() for p in modules.parameters()) <= _COPIED_WEIGHTS
    renormed = {
        id(m.weight)
        for m in modules.modules()
        if getattr(m, "max_norm", None) and hasattr(m, "weight")
    }
    return {
        id(p): nn.Parameter(
            p.detach().clone() if small or id(p) in renormed else p.detach(), p.requires_grad
        )
        for p in modules.parameters()
    }


def _blank_like(lazy: Any) -> Tensor:
    """A lazy buffer has no deep copy."""
    return type(lazy)(lazy.requires_grad, lazy.device, lazy.dtype)


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad).clone()


@contextmanager
def rehearsal(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Rehearsal]:
    """Inside, the model has stand-in weights and a copy of its state, and the batch is a copy."""
    model = checked_model(model)
    held = [t for m in all_modules(model) for t in (*m.parameters(False), *m.buffers(False))]
    devices = {tensor.device for tensor in (*held, *tensors_in((args, kwargs)))}
    with ExitStack() as stack:
        stack.enter_context(randomness_kept(devices))
        args, kwargs = map_tensors((args, kwargs), _own_copy)
        # A lazy module changes its class when called, and a scripted one keeps its state in C++.
        scripted = any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())
        if scripted or any(map(is_lazy, held)):
            model = copy.deepcopy(model, {id(t): _blank_like(t) for t in held if is_lazy(t)})
        else:
            modules = nn.ModuleList(all_modules(model))
            state = ModuleState(modules, [*args, *kwargs.values()])
            stack.enter_context(sandbox(state, _stand_ins(modules), user_hooks=True))
        yield Rehearsal(model, all_modules(model), args, kwargs)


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
    total = torch.zeros(())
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
