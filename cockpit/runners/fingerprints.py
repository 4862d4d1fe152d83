"""A short hash of code and values, which is the same in every process that has the same ones.

The user's own code counts by what it does, with all that it names. A library's counts by its name.
"""

import argparse
import dataclasses
import enum
import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial, partialmethod
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from cockpit.capture.reachable import ATOMS, is_a_tracker, is_foreign
from cockpit.capture.trees import slots_of
from cockpit.runners.bytecode import read_bytecode

_ALWAYS_LIBRARIES = ("cockpit", "torch", "torchvision", "numpy")
# Code that uses one of these may read any attribute.
_BY_COMPUTED_NAME = frozenset(
    {"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple", "replace"}
)
_SPECIAL_VALUES = ("__slots__", "__constants__")
_KNOWN_BY_TEXT = ("torch", "numpy", "builtins", "re", "decimal", "fractions")


def fingerprint(value: Any, own_packages: Collection[str] = ()) -> str:
    """`own_packages` count as the user's code even if they are installed."""
    names: set[str] = set()
    tensors: dict[int, tuple[Any, str]] = {}
    while True:
        # Which attributes count is only known once all the code has been seen.
        walk = _Walk(frozenset(names), own_packages, tensors)
        found = walk.digest(value)
        if walk.names <= names:
            return found
        names |= walk.names


class _Walk:
    """Describes each object once, in the order in which it is met.

    Attributes:
        names: The attributes that the code met so far reads.
    """

    def __init__(
        self, read: frozenset[str], own: Collection[str], tensors: dict[int, tuple[Any, str]]
    ) -> None:
        self.names: set[str] = set()
        self._read, self._own, self._tensors = read, own, tensors
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._waiting: deque[Any] = deque()

    def digest(self, root: Any) -> str:
        hashed = hashlib.sha256(self._text(root).encode())
        while self._waiting:
            value = self._waiting.popleft()
            try:
                text = self._text(self._parts(value))
            except Exception:  # An odd object must not cost the run.
                text = _name(type(value))
            hashed.update(text.encode())
        return hashed.hexdigest()[:12]

    def _text(self, value: Any) -> str:
        """What has no identity of its own is spelled out, and the rest gets a number."""
        kind = type(value)
        if kind in ATOMS or value is ...:
            return hex(value) if kind is int else ascii(value)
        if kind is tuple:
            return f"({','.join(map(self._text, value))})"
        if kind in (set, frozenset):
            return self._text(("set", *sorted(value, key=_order)))
        if kind is MethodType:
            return self._text((value.__func__, value.__self__))
        if issubclass(kind, PurePath):
            return self._text(("path", value.name))
        if issubclass(kind, type) and not self._is_own(value.__module__):
            return _name(value)
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._numbers), value
            self._waiting.append(value)
        return f"#{self._numbers[id(value)][0]}"

    def _parts(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            if not self._is_own(value.__name__):
                return value.__name__
            return self._readable({n: v for n, v in vars(value).items() if not n.startswith("__")})
        if isinstance(value, Tensor | np.ndarray):
            if id(value) not in self._tensors:
                self._tensors[id(value)] = value, _contents(value)
            return self._tensors[id(value)][1]
        if isinstance(value, partial | partialmethod):
            return value.func, value.args, self._named(value.keywords)
        if isinstance(value, staticmethod | classmethod):
            return type(value), value.__func__
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, cached_property):
            return value.func
        if isinstance(value, enum.Enum):
            return type(value), value.name, value.value
        if isinstance(value, Mapping) and type(value).__module__ != "os":
            return type(value), *value.items()
        if isinstance(value, list | tuple | deque):
            return type(value), *value
        return type(value), self._state(value)

    def _function(self, function: FunctionType) -> Any:
        function = _as_written(function)
        code, home = function.__code__, function.__globals__
        cells = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is empty.
                cells[name] = cell.cell_contents
        if not self._is_own(home.get("__name__")):
            if hasattr(function, "__wrapped__"):
                settings = {name: value for name, value in cells.items() if type(value) in ATOMS}
                return home.get("__name__"), self._named(settings), function.__wrapped__
            return _name(function), self._named(cells)
        read = read_bytecode(code)
        self.names |= read.attributes | (read.variables.keys() & _BY_COMPUTED_NAME)
        named = {}
        for name, keys in read.variables.items():
            scope = cells if name in cells else home
            if name in scope and name not in ("__file__", "__name__"):
                named[name] = value = scope[name]
                if type(value) is dict and None not in keys:
                    named[name] = self._named(value, keys)
        return (
            read.operations,
            function.__defaults__,
            self._named(function.__kwdefaults__ or {}),
            self._named(vars(function), self._read),
            self._named(named),
            tuple(self._imported(*which, home.get("__package__")) for which in read.imports),
        )

    def _imported(self, name: str, dots: int, package: str | None) -> ModuleType | None:
        """What an `import` inside a function will find, if that is the user's."""
        with suppress(Exception):
            name = importlib.util.resolve_name("." * dots + name, package)
            if self._is_own(name.partition(".")[0]):
                return importlib.import_module(name)
        return None

    def _class(self, kind: type) -> Any:
        members = {}
        for name, member in vars(kind).items():
            is_code = isinstance(member, FunctionType | staticmethod | classmethod | property)
            is_bookkeeping = name.startswith(("__", "_abc_")) and name not in _SPECIAL_VALUES
            if (is_code or not is_bookkeeping) and not _is_inherited(kind, name):
                members[name] = _as_written(member)
        return kind.__bases__, self._named(members)

    def _state(self, value: Any) -> Any:
        kind: Any = type(value)
        if inspect.isroutine(value) and not hasattr(value, "__wrapped__"):
            return getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        if isinstance(value, torch.jit.ScriptFunction | torch.jit.ScriptModule):
            return value.code
        if is_a_tracker(value) or isinstance(value, torch.device):
            return None
        state = dict(getattr(value, "__dict__", {}))
        state |= {name: getattr(value, name) for name in slots_of(kind) if hasattr(value, name)}
        if "__wrapped__" in state:
            return state["__wrapped__"]
        is_own = [self._is_own(base.__module__) for base in kind.__mro__[:-1]]
        if all(is_own) or kind in (argparse.Namespace, SimpleNamespace):
            # A script's arguments hold the seed and the rate too, which the network never reads.
            return self._readable(state)
        if not state and kind.__module__.partition(".")[0] in _KNOWN_BY_TEXT:
            return None if " at 0x" in (text := repr(value)).lower() else text
        # The other objects of libraries are loggers, files, bars and the like.
        is_setting = dataclasses.is_dataclass(value) or hasattr(value, "to_dict")
        counts = any(is_own) or is_setting or callable(value) or isinstance(value, Dataset)
        if not counts or (is_foreign(kind) and not isinstance(value, nn.Module)):
            return None
        return self._named(state)

    def _readable(self, attributes: Mapping[str, Any]) -> Any:
        is_whole = not _BY_COMPUTED_NAME.isdisjoint(self._read)
        return self._named(attributes, None if is_whole else self._read)

    @staticmethod
    def _named(values: Mapping[str, Any], only: Iterable[str | None] | None = None) -> Any:
        names = values.keys() if only is None else values.keys() & only
        return tuple((name, values[name]) for name in sorted(names))

    def _is_own(self, module: str | None) -> bool:
        if module in (None, "__main__"):
            return True
        package = str(module).partition(".")[0]
        if package in _ALWAYS_LIBRARIES:
            return False
        if package in self._own:
            return True
        spec = getattr(sys.modules.get(package), "__spec__", None)
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
        place = str(spec and (spec.origin or list(spec.submodule_search_locations or ())))
        is_standard = package in sys.stdlib_module_names and (
            place in ("built-in", "frozen", "None") or place.startswith(sys.base_prefix)
        )
        return not (is_standard or "site-packages" in place or "dist-packages" in place)


def _as_written(member: Any) -> Any:
    """PyTorch wraps the `step` of an optimizer's class when it builds the first object."""
    while isinstance(member, FunctionType) and hasattr(member, "hooked"):
        if member.__globals__.get("__name__") != "torch.optim.optimizer":
            break
        member = vars(member)["__wrapped__"]
    return member


def _is_inherited(kind: type, name: str) -> bool:
    """Such a member appears when PyTorch wraps it, and goes when the class is pickled."""
    own, *above = (_as_written(vars(b)[name]) for b in kind.__mro__ if name in vars(b))
    if not above or type(own) is not type(above[0]):
        return False
    if isinstance(own, FunctionType) and str(own.__module__).startswith("torch."):
        return own.__qualname__ == above[0].__qualname__  # Pickling may have copied it.
    return own is above[0] or (type(own) in ATOMS and own == above[0])


def _name(value: Any) -> str:
    """Without the submodule, since libraries move their code about."""
    return f"{str(value.__module__).partition('.')[0]}:{value.__qualname__}"


def _order(item: Any) -> str:
    is_plain = type(item) in ATOMS or isinstance(item, tuple | enum.Enum)
    return repr(item) if is_plain else getattr(item, "__qualname__", type(item).__qualname__)


def _contents(value: Tensor | np.ndarray) -> str:
    if isinstance(value, Tensor):
        flat = value.detach().cpu().to_dense().reshape(-1).contiguous()
        raw: Any = flat.view(torch.uint8).numpy() if len(flat) else b""
    elif value.dtype.hasobject:
        raw = fingerprint(value.tolist()).encode()
    else:
        raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    return f"{value.dtype} {tuple(value.shape)} {hashlib.sha256(raw).hexdigest()}"
