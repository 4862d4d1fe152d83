"""A batch of any form as tensors and plain data, which `torch.load` reads without running code."""

import enum
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cockpit.capture.reachable import ATOMS, is_foreign, is_trusted
from cockpit.capture.trees import children, slots_of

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
    if not is_inert or kind.__new__ is not object.__new__:
        return SimpleNamespace(**fields)
    value = object.__new__(kind)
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
