"""The batch and the weights with which a run first met NaN or Inf."""

import os
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture.calls import Call, autocast
from cockpit.capture.trees import map_tensors, named_arguments
from cockpit.capture.wrappers import module_names, unwrap
from cockpit.checks.contents import is_plain
from cockpit.checks.monitor.plain_data import as_data, from_data
from cockpit.checks.nan_tracer import trace
from cockpit.checks.rerun import rerun
from cockpit.log import log_stem
from cockpit.randomness import randomness_kept

_FORMAT = "cockpit-nan-case"


def place(kind: str, where: str | None = None, operation: str | None = None) -> dict[str, Any]:
    return {"kind": kind, "where": where, "operation": operation}


def nan_origin(model: nn.Module, call: Call, backward: bool = True) -> dict[str, Any] | None:
    """Where the NaN or Inf in a call's output comes from or, with `backward`, in its gradients."""
    with torch.enable_grad(), rerun(model, call) as again:
        report = trace(again, None, backward)
    if (origin := report.origin) is None or origin.deliberate:
        return None
    module = origin.module or type(model).__name__
    if origin.stage == "input":
        held = dict(named_arguments(*call.arguments)).get(origin.operation)
        if held is None or held.ndim != 2 or not is_plain(held):
            return place("input", "input")
        return place("input", f"input column {int((~held.isfinite()).any(0).nonzero()[0])}")
    if origin.stage in ("parameter", "buffer"):
        return place("parameter", origin.operation)
    if origin.stage == "backward":
        return place("backward", module, origin.operation)
    return place("forward", module) | ({"function": origin.operation} if origin.operation else {})


@dataclass
class NanCase:
    """On the CPU. Its file holds tensors and plain data only, so loading it runs no code.

    Attributes:
        step: When it happened.
        module: The name of the submodule that was called, or "" for the model.
        args: The call's positional arguments.
        kwargs: Its keyword arguments.
        target: What the loss compared the output with, if Cockpit knows that loss.
        weights: The model's `state_dict` before the optimizer's step.
        training: Whether each module was in training mode.
        random: By device, the generator's state before the call.
        autocast: By device type, the name of the autocast dtype.
    """

    step: int
    module: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Tensor | None
    weights: dict[str, Any]
    training: dict[str, bool]
    random: dict[str, Tensor]
    autocast: dict[str, str]

    @classmethod
    def capture(cls, step: int, model: nn.Module, call: Call, target: Tensor | None) -> "NanCase":
        """Copy a pass and the model's present state."""
        modules = dict(model.named_modules())
        generators: dict[Any, Tensor] = {"cpu": call.random.cpu}
        generators |= call.random.accelerators
        return cls(
            step,
            module_names(model)[call.module],
            from_data(as_data(call.arguments[0])),
            from_data(as_data(call.arguments[1])),
            as_data(target),
            as_data(model.state_dict()),
            {name: module.training for name, module in modules.items()},
            {str(device): state for device, state in generators.items()},
            {
                kind: str(dtype).removeprefix("torch.")
                for kind, dtype in call.autocast.items()
                if dtype
            },
        )

    def save_beside(self, log: Path) -> Path:
        """Write `<log>.nan.pt`, or a numbered name if that is taken."""
        names = (f"{log_stem(log)}.nan{number or ''}.pt" for number in count())
        path = next(p for p in map(log.with_name, names) if not os.path.lexists(p))
        torch.save({"format": _FORMAT, **as_data(vars(self))}, path)
        return path

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "NanCase":
        """Read a saved case, with `weights_only=True`."""
        try:
            data = torch.load(path, map_location="cpu", weights_only=True)
        except OSError:
            raise
        except Exception as error:
            raise ValueError(f"{path}: is damaged, or holds more than tensors and data") from error
        if not isinstance(data, dict) or data.pop("format", None) != _FORMAT:
            raise ValueError(f"{path}: is not a NaN case that Cockpit saved")
        if data.keys() != cls.__dataclass_fields__.keys():
            raise ValueError(f"{path}: has other fields than this version of Cockpit knows")
        return cls(**from_data(data))

    def replay(self, model: nn.Module) -> Any:
        """Load the weights and modes into `model`, run the batch, and return the output.

        It is an ordinary call, with the dropout masks of the run: hooks and breakpoints work, and
        so does a backward pass. The random state is put back afterwards.
        """
        call = self._restore(unwrap(model))
        with randomness_kept(call.random.accelerators), autocast(call.autocast):
            call.random.restore()
            return call.module(*call.arguments[0], **call.arguments[1])

    def origin(self, model: nn.Module) -> dict[str, Any] | None:
        """Load the weights and modes into `model`, and say where it first makes NaN or Inf.

        Returns:
            A dict with `kind`, `where` and `operation`, or None if the model now makes neither.
        """
        found = nan_origin(model := unwrap(model), self._restore(model))
        return found and place(found["kind"], found["where"], found["operation"])

    def _restore(self, model: nn.Module) -> Call:
        model.load_state_dict(self.weights)
        for name, module in model.named_modules():
            module.training = self.training.get(name, module.training)
        device = next(model.parameters()).device
        args, kwargs = map_tensors((self.args, self.kwargs), lambda t: t.to(device, copy=True))
        (module,) = (m for m, name in module_names(model).items() if name == self.module)
        call = Call(module, module, (args, kwargs), [device], foreseen=False)
        call.random.cpu = self.random["cpu"]
        states = call.random.accelerators.items()
        call.random.accelerators = {d: self.random.get(str(d), state) for d, state in states}
        call.autocast = {kind: getattr(torch, name) for kind, name in self.autocast.items()}
        return call
