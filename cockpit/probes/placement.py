"""On which devices the model, the batch and the optimizer's state lie."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cockpit import text
from cockpit.capture.trees import named_arguments, named_tensors
from cockpit.checks.devices import Placed, census, model_tensors
from cockpit.checks.moments import ProbeResult
from cockpit.checks.rerun import checked_model
from cockpit.probes.messages import announced

_REMEDIES = {
    "parameter": "Move the model with model.to(device), unless it is split on purpose.",
    "buffer": "Move the model with model.to(device), unless it is split on purpose.",
    "attribute": "model.to() passes over plain attributes: use register_buffer.",
    "unregistered": "model.to() passes over layers in a plain list or dict: use nn.ModuleList.",
    "batch": "Move the batch with x = x.to(device), which returns a new tensor.",
    "optimizer": "Move the model before the optimizer is made or its state is loaded.",
}


@dataclass(frozen=True, repr=False)
class Devices(ProbeResult):
    """Where each tensor lies.

    Attributes:
        tensors: All but scalars on the CPU, which PyTorch accepts beside any device.
        device: That of most of the model's parameters. None if there is no tensor.
    """

    tensors: list[Placed]
    device: torch.device | None

    @property
    def strays(self) -> list[Placed]:
        """The tensors that lie elsewhere."""
        return [placed for placed in self.tensors if placed.device != self.device]

    @property
    def ok(self) -> bool:
        """Whether all tensors share one device."""
        return not self.strays

    def __repr__(self) -> str:
        if self.device is None:
            return "There is no tensor to place."
        if self.ok:
            roles = ", ".join(dict.fromkeys(placed.role for placed in self.tensors))
            return f"All on {self.device}: {text.counted(len(self.tensors), 'tensor')} ({roles})."
        groups: dict[tuple[str, str], list[str]] = {}
        for role, name, device in self.tensors:
            groups.setdefault((str(device), role), []).append(name)
        rows = [(*key, text.listed(names)) for key, names in groups.items()]
        remedies = dict.fromkeys(_REMEDIES[placed.role] for placed in self.strays)
        verdict = f"{text.counted(len(self.strays), 'tensor')} not on {self.device}:"
        return "\n".join([verdict, text.table(rows), *remedies])


def _in_the_optimizer(optimizer: Any, model: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    for g, group in enumerate(optimizer.param_groups):
        for index, parameter in enumerate(group["params"]):
            owner = names.get(parameter, f"param_groups[{g}][{index}]")
            yield "optimizer", owner, parameter
            for name, tensor in named_tensors(optimizer.state.get(parameter), owner):
                yield "optimizer", name, tensor


def devices(
    model: nn.Module,
    /,
    *args: Any,
    optimizer: torch.optim.Optimizer | None = None,
    quiet: bool = False,
    **kwargs: Any,
) -> Devices:
    """Check that the model, a batch and the optimizer's state share a device. Nothing is run.

    Args:
        model: Its plain tensor attributes, and layers in plain lists, count too.
        *args: The batch, in any nesting.
        optimizer: Adds its parameters and its state.
        quiet: Log nothing.
        **kwargs: More of the batch.
    """
    model = checked_model(model)
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer= must be a torch optimizer, got {type(optimizer).__name__}")
    found = [*model_tensors(model), *(("batch", *named) for named in named_arguments(args, kwargs))]
    found += [] if optimizer is None else _in_the_optimizer(optimizer, model)
    return announced(Devices(*census(found)), quiet)
