"""The batch and the weights with which a run first met NaN or Inf, or had its worst spike."""

import enum
import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cockpit.capture.calls import Call, autocast
from cockpit.capture.reachable import ATOMS, is_foreign, is_trusted
from cockpit.capture.snapshot import StandIns
from cockpit.capture.trees import children, map_tensors, named_arguments, slots_of
from cockpit.capture.wrappers import module_names, unwrap
from cockpit.checks.moments import is_plain
from cockpit.checks.nan_tracer import trace
from cockpit.checks.rerun import rerun
from cockpit.log import log_stem
from cockpit.randomness import randomness_kept

_CLASS = "__cockpit_class__"
_MAX_DEPTH = 12


def as_data(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """On the CPU. An object becomes the name of its class and its fields, or else None."""
    kind: Any = type(value)
    name = f"{kind.__module__}:{kind.__qualname__}"
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True).as_subclass(Tensor)
    if kind in ATOMS or isinstance(value, (torch.dtype, torch.device, torch.Size)):
        return value
    if isinstance(value, np.generic):
        return as_data(value.item())
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {
            _CLASS: name,
            "fields": torch.from_numpy(value.astype(value.dtype.newbyteorder("="))),
        }
    if isinstance(value, enum.Enum):
        return {_CLASS: name, "fields": value.name}
    if isinstance(value, (set, frozenset, np.ndarray)):
        return as_data(list(value.tolist() if isinstance(value, np.ndarray) else value), depth)
    if isinstance(value, Mapping) and not is_trusted(kind.__module__) and depth:
        own = {k: v for k, v in getattr(value, "__dict__", {}).items() if vars(value) is not value}
        return {
            _CLASS: name,
            "fields": as_data(own, depth - 1),
            "items": as_data(dict(value), depth - 1),
        }
    parts = (value if isinstance(value, Mapping) else children(value)).items() if depth else ()
    fields = {
        k: as_data(item, depth - 1) for k, item in parts if type(k) in ATOMS or type(k) is tuple
    }
    if isinstance(value, Mapping):
        return fields
    if hasattr(value, "_fields") and isinstance(value, tuple):
        return {_CLASS: name, "fields": dict(zip(kind._fields, fields.values(), strict=False))}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(fields.values())
    return {_CLASS: name, "fields": fields} if fields and not is_foreign(kind) else None


def from_data(data: Any) -> Any:
    """An object whose class is not loaded comes back as a `SimpleNamespace`."""
    if type(data) in (list, tuple):
        return type(data)(map(from_data, data))
    if not isinstance(data, dict):
        return data
    if _CLASS not in data:
        return {key: from_data(item) for key, item in data.items()}
    fields = from_data(data["fields"])
    if isinstance(fields, Tensor):
        return fields.numpy()
    kinds = [k for k in _classes(object) if f"{k.__module__}:{k.__qualname__}" == data[_CLASS]]
    kind: Any = kinds[-1] if kinds else None
    if isinstance(fields, str):
        return kind[fields] if kind and issubclass(kind, enum.Enum) else fields
    if kind and issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    # No constructor runs, and no finaliser may.
    is_inert = kind and not (is_trusted(kind.__module__) or hasattr(kind, "__del__"))
    base: Any = next((b for b in (OrderedDict, dict) if kind and issubclass(kind, b)), object)
    if not is_inert or kind.__new__ is not base.__new__:
        return from_data(data["items"]) if "items" in data else SimpleNamespace(**fields)
    value = base.__new__(kind)
    for key, item in from_data(data["items"]).items() if base is not object else ():
        base.__setitem__(value, key, item)
    for name, item in fields.items():
        if name in slots_of(kind):
            slots_of(kind)[name].__set__(value, item)
        else:
            vars(value)[name] = item
    return value


def _classes(base: type) -> Iterator[type]:
    """All that are loaded. Importing one would run code."""
    kinds: list[type] = type.__subclasses__(base)
    for kind in kinds:
        if kind.__base__ is base:
            yield kind
            yield from _classes(kind)


_FORMAT = "cockpit-nan-case"


def place(kind: str, where: str | None = None, operation: str | None = None) -> dict[str, Any]:
    return {"kind": kind, "where": where, "operation": operation}


def nan_origin(
    model: nn.Module, call: Call, backward: bool = True, weights: StandIns | None = None
) -> dict[str, Any] | None:
    """Where the NaN or Inf in a call's output comes from or, with `backward`, in its gradients."""
    with torch.enable_grad(), rerun(model, call, weights) as again:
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
    def capture(
        cls,
        step: int,
        model: nn.Module,
        call: Call,
        target: Tensor | None,
        weights: StandIns | None = None,
    ) -> "NanCase":
        """Copy a pass and the model's present state, or the `weights` that stand in for it."""
        state = model.state_dict(keep_vars=bool(weights))
        modules = dict(model.named_modules())
        generators: dict[Any, Tensor] = {"cpu": call.random.cpu}
        generators |= call.random.accelerators
        return cls(
            step,
            module_names(model)[call.module],
            from_data(as_data(call.arguments[0])),
            from_data(as_data(call.arguments[1])),
            as_data(target),
            as_data({name: (weights or {}).get(id(value), value) for name, value in state.items()}),
            {name: module.training for name, module in modules.items()},
            {str(device): state for device, state in generators.items()},
            {
                kind: str(dtype).removeprefix("torch.")
                for kind, dtype in call.autocast.items()
                if dtype
            },
        )

    def save_beside(self, log: Path, kind: str = "nan", replacing: Path | None = None) -> Path:
        """Write `<log>.nan.pt`, or a numbered name if that is taken and not to be replaced."""
        names = (f"{log_stem(log)}.{kind}{number or ''}.pt" for number in count())
        path = replacing or next(p for p in map(log.with_name, names) if not os.path.lexists(p))
        path.parent.mkdir(parents=True, exist_ok=True)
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
