"""Run a forward pass again, module by module. This is done only when something looks wrong."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture.calls import autocast, autocast_dtypes
from cockpit.capture.module_state import ModuleState, sandbox
from cockpit.capture.randomness import RandomState, randomness_kept
from cockpit.capture.trees import map_tensors
from cockpit.checks.monitor.forward import Pass
from cockpit.checks.monitor.subject import module_names, unwrapped
from cockpit.ranks.guard import collectives_refused

# A module's name, and its arguments or its result.
Visit = Callable[[str, Any], None]


@dataclass
class Rerun:
    """A pass that can be repeated without a trace on the model or on the random state."""

    model: nn.Module
    call: Pass

    @classmethod
    def of(
        cls, model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None
    ) -> "Rerun":
        """The pass that `model(*args, **kwargs)` would be now."""
        model = unwrapped(model)
        devices = list({parameter.device for parameter in model.parameters()})
        random, dtypes = RandomState(devices), autocast_dtypes(devices)
        return cls(model, Pass(model, tuple(args), dict(kwargs or {}), random, dtypes))

    @contextmanager
    def running(
        self,
        enter: Visit | None = None,
        leave: Visit | None = None,
        *,
        gradients: bool = False,
        weights: Mapping[int, Tensor] | None = None,
    ) -> Iterator[Callable[[], Any]]:
        """Gives a function that runs the pass. `weights` replace parameters, by their id."""
        call, names = self.call, module_names(self.model)
        state = call.state or ModuleState(call.module)
        stand_ins: dict[int, Tensor] = {
            id(p): nn.Parameter(p.detach()) for p in call.module.parameters() if p.requires_grad
        }

        def run() -> Any:
            args, kwargs = map_tensors((call.args, call.kwargs), lambda t: t.detach().clone())
            call.random.restore()
            with autocast(call.autocast):
                return call.module(*args, **kwargs)

        with (
            randomness_kept(call.random.accelerators),
            collectives_refused(),
            torch.set_grad_enabled(gradients),
            sandbox(state, {**stand_ins, **(weights or {})}),
        ):
            # These hooks sit on the throwaway state, and go with it.
            for module in state.modules:
                if not isinstance(module, torch.jit.ScriptModule):
                    _visit(module, names.get(module, type(module).__name__), enter, leave)
            yield run


def _visit(module: nn.Module, name: str, enter: Visit | None, leave: Visit | None) -> None:
    if enter is not None:
        module.register_forward_pre_hook(
            lambda _, args, kwargs: enter(name, (args, kwargs)), with_kwargs=True
        )
    if leave is not None:
        module.register_forward_hook(lambda _, _args, result: leave(name, result))
