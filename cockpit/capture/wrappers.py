"""The model and the optimizer inside their wrappers, and the names of the model's modules."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from cockpit.capture.hooks import Hook
from cockpit.capture.reachable import MODULE_REGISTRIES
from cockpit.text import unused_name

_FRAMEWORKS = ("accelerate.", "lightning.", "pytorch_lightning.", "lightning_fabric.")
_LONGEST_SEARCHED = 1024


def unwrap(model: nn.Module) -> nn.Module:
    """What `torch.compile` and the data-parallel wrappers hold."""
    name = "module" if isinstance(model, (DataParallel, DistributedDataParallel)) else "_orig_mod"
    inner = model._modules[name] if name in model._modules else None  # noqa: SIM401
    return model if inner is None else unwrap(inner)


def unwrap_optimizer(optimizer: Any) -> Any:
    """A framework's wrapper steps through the framework's state, and does not pass hooks on."""
    if not type(optimizer).__module__.startswith(_FRAMEWORKS):
        return optimizer
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    return optimizer if inner is None else unwrap_optimizer(inner)


def optimizers_in(given: Any) -> list[Any]:
    """Those of an `optimizer=` argument, which is None, one, or a list."""
    listed = [] if given is None else given if isinstance(given, (list, tuple)) else [given]
    for optimizer in listed:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(
                f"optimizer= must be a torch optimizer or a list of them, got {optimizer!r}"
            )
    return list(dict.fromkeys(map(unwrap_optimizer, listed)))


def parameters_of(optimizers: Iterable[Any]) -> Iterator[Any]:
    return (p for each in optimizers for group in each.param_groups for p in group["params"])


def learning_rates(*optimizers: Any) -> list[Any]:
    """By group, over all the optimizers: a number, a tensor, or None."""
    return [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]


class Modules(nn.Module):
    """Modules that train together, as one model that is called by its parts."""

    def __init__(self, named: Iterable[tuple[str, nn.Module]]) -> None:
        super().__init__()
        for name, module in named:
            self._modules[unused_name(name, self._modules)] = module


def unregistered(module: nn.Module, prefix: str) -> Iterator[tuple[Any, str]]:
    """The layers and parameters that a module keeps in plain lists and dicts, with their names."""

    def search(value: Any, name: str, depth: int) -> Iterator[tuple[Any, str]]:
        if isinstance(value, (nn.Module, nn.Parameter)):
            yield value, name
        elif depth and isinstance(value, (list, tuple, dict)) and len(value) <= _LONGEST_SEARCHED:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from search(item, f"{name}[{key!r}]", depth - 1)

    for attribute, value in vars(module).items():
        if attribute not in MODULE_REGISTRIES and not isinstance(value, nn.Module):
            yield from search(value, f"{prefix}.{attribute}".lstrip("."), 3)


def module_names(model: nn.Module, root: str = "") -> dict[nn.Module, str]:
    """Unlike `named_modules`, this finds unregistered layers too. `root` names the model."""
    names = {module: name for name, module in model.named_modules()}
    for owner in (pending := list(names)):
        for held, prefix in unregistered(owner, names[owner]):
            if isinstance(held, nn.Module):
                new = {m: n for n, m in held.named_modules(prefix=prefix) if m not in names}
                names.update(new)
                pending += new
    return names | {model: root}


def instances_of(kind: type) -> list[Any]:
    """Those that are alive, also of its subclasses. An object refers to its class."""
    kinds = [kind]
    for each in kinds:
        kinds += type.__subclasses__(each)
    return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]


def compiled_wrappers(model: nn.Module) -> list[nn.Module]:
    """The results of `torch.compile(model)`. The model itself does not know of them."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None:
        return []
    return [wrapper for wrapper in instances_of(frames.OptimizedModule) if unwrap(wrapper) is model]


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
