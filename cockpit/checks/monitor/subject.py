"""The model under observation, without its wrappers."""

from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel


def _inside(module: nn.Module) -> nn.Module | None:
    if isinstance(module, (DataParallel, DistributedDataParallel)):
        return module.module
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401


def unwrapped(model: nn.Module) -> nn.Module:
    """What `torch.compile` and the data-parallel wrappers hold."""
    while (inner := _inside(model)) is not None:
        model = inner
    return model


def entrance(model: nn.Module) -> nn.Module:
    """Where a hook sees every call. Inside a compiled wrapper it would be traced away."""
    while isinstance(model, DistributedDataParallel):
        model = model.module
    return model


def is_sharded(model: nn.Module) -> bool:
    """Whether reading the weights, or running the model, takes the other ranks."""
    if any(type(p).__name__ in ("DTensor", "FlatParameter") for p in model.parameters()):
        return True
    kinds = (kind.__name__ for module in model.modules() for kind in type(module).__mro__)
    return any(kind in ("FSDPModule", "FullyShardedDataParallel") for kind in kinds)


def module_names(model: nn.Module) -> dict[nn.Module, str]:
    """The model itself goes by the name of its class."""
    return {module: name or type(module).__name__ for name, module in model.named_modules()}


def layer_of(parameter: str) -> str:
    return parameter.rpartition(".")[0] or parameter


def innermost_optimizer(optimizer: Any) -> Any:
    """Lightning and Accelerate wrap the optimizer, and do not pass hooks on."""
    for _ in range(4):
        attributes = getattr(optimizer, "__dict__", {})
        inner = attributes.get("_optimizer", attributes.get("optimizer"))
        if not hasattr(inner, "param_groups"):
            break
        optimizer = inner
    return optimizer
