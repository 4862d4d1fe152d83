"""The batch and the weights with which a run first met NaN or Inf."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture.calls import autocast
from cockpit.capture.randomness import RandomState, randomness_kept
from cockpit.capture.trees import map_tensors
from cockpit.checks.monitor.forward import Pass
from cockpit.checks.monitor.origins import non_finite_origin
from cockpit.checks.monitor.rerun import Rerun
from cockpit.checks.monitor.subject import unwrapped
from cockpit.log import log_stem

_FORMAT = "cockpit-nan-case"


@dataclass
class NanCase:
    """Tensors and plain data only, on the CPU, so that loading it runs no code.

    Attributes:
        step: When it happened.
        module: The name of the submodule that was called, or "" for the model.
        args: The call's positional arguments. An object that is not plain data becomes None.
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
    def capture(cls, step: int, model: nn.Module, call: Pass, target: Tensor | None) -> "NanCase":
        """Copy a pass and the model's present state."""
        modules = dict(model.named_modules())
        generators: dict[Any, Tensor] = {"cpu": call.random.cpu}
        generators |= call.random.accelerators
        return cls(
            step,
            next(name for name, module in modules.items() if module is call.module),
            _as_data(call.args),
            _as_data(call.kwargs),
            _as_data(target),
            _as_data(model.state_dict()),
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
        torch.save({"format": _FORMAT, **vars(self)}, path)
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
        return cls(**data)

    def replay(self, model: nn.Module) -> Any:
        """Load the weights and modes into `model`, run the batch, and return the output.

        It is an ordinary call, with the dropout masks of the run: hooks and breakpoints work, and
        so does a backward pass. The random state is put back afterwards.
        """
        call = self._restore(model).call
        with randomness_kept(call.random.accelerators), autocast(call.autocast):
            call.random.restore()
            return call.module(*call.args, **call.kwargs)

    def origin(self, model: nn.Module) -> dict[str, Any] | None:
        """Load the weights and modes into `model`, and say where it first makes NaN or Inf.

        Returns:
            A dict with `kind`, `where` and `operation`, or None if the model now makes neither.
        """
        return non_finite_origin(self._restore(model))

    def _restore(self, model: nn.Module) -> Rerun:
        model = unwrapped(model)
        model.load_state_dict(self.weights)
        for name, module in model.named_modules():
            module.training = self.training.get(name, module.training)
        device = next(model.parameters()).device
        args, kwargs = map_tensors((self.args, self.kwargs), lambda t: t.to(device, copy=True))
        random = RandomState([device], torch_only=True)
        random.cpu = self.random["cpu"]
        random.accelerators = {
            d: self.random.get(str(d), s) for d, s in random.accelerators.items()
        }
        dtypes = {kind: getattr(torch, name) for kind, name in self.autocast.items()}
        return Rerun(model, Pass(model.get_submodule(self.module), args, kwargs, random, dtypes))


def _as_data(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True).as_subclass(Tensor)
    if isinstance(value, Mapping):
        return {key: _as_data(item) for key, item in value.items() if type(key) in (str, int)}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(_as_data, value))
    return value if type(value) in (bool, int, float, str) else None
