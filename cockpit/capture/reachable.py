"""Find every place in which the user's code can keep state.

The search follows what the code can follow: closures, containers, and the globals and attributes
whose names occur in it. So a model's reference to its trainer is left alone unless `forward`, or
something that it calls, names it.
"""

import array
import builtins
import dis
import enum
import gc
import io
import random
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from operator import attrgetter, is_, methodcaller
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cockpit.capture.fsdp import FSDP2
from cockpit.capture.trees import slots_of
from cockpit.errors import Skip
from cockpit.internals import DataLoaderIterator, internal

ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None)})
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
METHODS = (MethodType, BuiltinFunctionType, MethodWrapperType)
LOCK = type(threading.Lock())
ABSENT: Any = object()
MODULE_REGISTRIES = frozenset(
    name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set))
)
"""The attributes in which a module keeps its children, tensors and hooks."""
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
MODULE_CONTENTS = ("_modules", "_parameters", "_buffers")
_MOST_OBJECTS, _LONGEST_UNNAMED = 2**18, 4096
# Calls within installed libraries. Without a bound, names lead through all that is installed.
_DEEPEST_IN_LIBRARIES = 3
# Their code keeps no state of the program's in globals or classes.
_TRUSTED = sys.stdlib_module_names | {"torch", "triton", "numpy", "backpack", "cockpit"}
_OUR_PROGRAMS = ("cockpit.data", "cockpit.demo", "cockpit.drills", "cockpit.runners")
_STATELESS = frozenset(
    {"cockpit", "logging", "threading", "pathlib", "typing", "abc", "_abc", "re", "dataclasses"}
    | {"builtins", "datetime", "decimal", "_thread", "_struct", "zoneinfo", "_contextvars"}
    | {"triton"}  # All that its kernels keep is compiled code.
)
_OUTSIDE = frozenset({"queue", "multiprocessing", "concurrent", "asyncio", "subprocess", "socket"})
_TRACKERS = ("wandb.", "mlflow.", "tensorboardX.", "torch.utils.tensorboard.")
_TRACKING_METHODS = ("LightningModule.log", "LightningModule.log_dict")
_BY_COMPUTED_NAME = frozenset({"getattr", "setattr", "vars", "__dict__", "attrgetter", "globals"})
_ONLY_BY_NAME = ("lightning.", "pytorch_lightning.")  # A trainer leads to all data of the run.
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_NEVER_RUN = frozenset(
    f"__{name}__"
    for name in (
        *("init", "new", "post_init", "init_subclass", "getstate", "setstate", "reduce"),
        *("reduce_ex", "deepcopy", "repr", "dir", "annotations", "dataclass_fields"),
    )
)
_LRU_CACHE = type(lru_cache(print))
_IMMUTABLE_TYPE = 1 << 8


def is_a(value: Any, kinds: Any) -> bool:
    """Unlike `isinstance`, this runs no code of a proxy's or a lazy object's."""
    return issubclass(type(value), kinds)


def is_trusted(module: Any) -> bool:
    """Whether the module of this name is a part of Python, PyTorch, NumPy or Cockpit."""
    return _is_trusted(str(module))


@lru_cache(maxsize=4096)
def _is_trusted(module: str) -> bool:
    return module.partition(".")[0] in _TRUSTED and not module.startswith(_OUR_PROGRAMS)


def _home_of(value: Any) -> str:
    if is_a(value, ModuleType):
        return str(vars(value).get("__name__"))
    return str((value if is_a(value, (type, FunctionType)) else type(value)).__module__)


def is_a_tracker(value: Any) -> bool:
    """Whether it is a part of an experiment tracker, to which a replay has nothing to say."""
    is_a_method = type(value) is FunctionType and value.__qualname__ in _TRACKING_METHODS
    return is_a_method or f"{_home_of(value)}.".startswith(_TRACKERS)


class Place:
    """Something mutable whose contents can be read and put back: here, a container."""

    def __init__(self, owner: Any) -> None:
        self.owner, self.key = owner, (id(owner), "")
        # A subclass may refuse changes, or count them.
        self._kind: Any = next(kind for kind in _CONTAINERS if is_a(owner, kind))

    def read(self) -> Any:
        """A dict or a list."""
        if is_a(self.owner, dict):
            return dict(self._kind.items(self.owner))
        return list(self._kind.__iter__(self.owner))

    def write(self, contents: Any) -> None:
        if is_a(self.owner, dict):
            if not all_same(list(self._kind.keys(self.owner)), list(contents)):
                self._kind.clear(self.owner)
            for key, value in contents.items():
                self._kind.__setitem__(self.owner, key, value)
        elif is_a(self.owner, (set, deque)):
            self._kind.clear(self.owner)
            (set.update if self._kind is set else deque.extend)(self.owner, contents)
        else:
            self._kind.__delitem__(self.owner, slice(None))
            self._kind.extend(self.owner, contents)


_CONTAINERS = (OrderedDict, dict, list, set, deque, bytearray, array.array)


class _Variable(Place):
    """One global, slot or cell. Without a value it is empty."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.key, self._name = owner, (id(owner), name), name

    def read(self) -> dict[str, Any]:
        with suppress(KeyError, AttributeError, ValueError):
            if type(self.owner) is dict:
                return {self._name: self.owner[self._name]}
            return {self._name: self._member.__get__(self.owner)}
        return {}

    def write(self, contents: dict[str, Any]) -> None:
        if type(self.owner) is not dict:
            member, owner = self._member, self.owner
            member.__set__(owner, contents[self._name]) if contents else member.__delete__(owner)
        elif contents:
            self.owner[self._name] = contents[self._name]
        else:
            del self.owner[self._name]

    @property
    def _member(self) -> Any:
        """A subclass may hide a slot behind a property."""
        kind: Any = type(self.owner)
        return slots_of(kind).get(self._name) or vars(kind)[self._name]


class _ClassAttributes(Place):
    def __init__(self, owner: type) -> None:
        self.owner, self.key = owner, (id(owner), "")

    def read(self) -> dict[str, Any]:
        setter: Any = type(self.owner).__setattr__
        # A class from C++ takes no changes of ours, and holds nothing of the program's.
        is_native = getattr(setter, "__objclass__", type) is not type
        return {} if is_native else dict(vars(self.owner))

    def write(self, contents: dict[str, Any]) -> None:
        for name in vars(self.owner).keys() - contents.keys():
            type.__delattr__(self.owner, name)
        for name, value in contents.items():
            if vars(self.owner).get(name, ABSENT) is not value:
                type.__setattr__(self.owner, name, value)


class _ContextVariable(Place):
    """One that has a value cannot be made empty again."""

    def __init__(self, owner: ContextVar[Any]) -> None:
        self.owner, self.key = owner, (id(owner), "")

    def read(self) -> list[Any]:
        return [] if (value := self.owner.get(ABSENT)) is ABSENT else [value]

    def write(self, contents: list[Any]) -> None:
        if contents:
            self.owner.set(contents[0])


def all_same(now: Any, then: Any) -> bool:
    """Whether two results of `Place.read` hold the very same objects."""
    if isinstance(now, dict):
        return all_same(list(now), list(then)) and all(map(is_, now.values(), then.values()))
    return len(now) == len(then) and all(map(is_, now, then))


def is_foreign(kind: Any) -> bool:
    """Whether its objects keep state out of Python's sight, as iterators and files do."""
    return _is_foreign(kind)


@lru_cache(maxsize=4096)
def _is_foreign(kind: Any) -> bool:
    homes = {str(base.__module__).partition(".")[0] for base in kind.__mro__[:-1]}
    if issubclass(kind, (io.IOBase, memoryview, DataLoaderIterator)) or homes & _OUTSIDE:
        return True
    known: Any = (*_CONTAINERS, *GENERATORS, *ATOMS, tuple, threading.local, enum.Enum)
    native = [
        base
        for base in kind.__mro__[:-1]
        if base.__flags__ & _IMMUTABLE_TYPE or is_a(vars(base).get("__new__"), BuiltinFunctionType)
    ]
    is_a_binding = "function_record" in kind.__name__  # what a pybind11 function is bound to
    is_known = issubclass(kind, (*known, np.ndarray, np.generic, np.dtype)) or "torch" in homes
    if not native or is_known or is_a_binding:
        return False
    is_code = any("__call__" in vars(base) or "__get__" in vars(base) for base in native)
    is_harmless = is_code or all(
        str(base.__module__).partition(".")[0] in _STATELESS | {"types"} for base in native
    )
    return issubclass(kind, Iterator) or not is_harmless


class _Names(NamedTuple):
    attributes: frozenset[str]
    variables: frozenset[str]
    imports: frozenset[str]
    texts: frozenset[str]
    assigned: frozenset[str]  # globals and attributes


@lru_cache(maxsize=2**15)
def _names_in(code: CodeType) -> _Names:
    operations = list(dis.get_instructions(code))
    variables = {op.argval for op in operations if op.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    attributes = {
        op.argval for op in operations if op.opname.endswith(("_ATTR", "_METHOD", "_FROM"))
    }
    assigned = {op.argval for op in operations if op.opname in ("STORE_GLOBAL", "STORE_ATTR")}
    imports = {op.argval for op in operations if op.opname == "IMPORT_NAME"}
    texts = {const for const in code.co_consts if type(const) is str and " " not in const}
    own = _Names(*map(frozenset, (attributes, variables, imports, texts, assigned)))
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return _Names(*(frozenset().union(*sets) for sets in zip(own, *inner, strict=True)))


@lru_cache(maxsize=4096)
def _special_methods(kind: type) -> list[str]:
    return [name for name in vars(kind) if name.startswith("__") and name not in _NEVER_RUN]


def _length(value: Any) -> int:
    return len(value) if type(value) in (*_CONTAINERS, tuple) else 0


def _is_in_a_library(file: object) -> bool:
    return "-packages" in str(file)


def _cells_of(function: FunctionType) -> list[CellType]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [cell for name, cell in cells if name != "__class__"]


class Reachable:
    """What the code and objects among `roots` can get at.

    Args:
        hooks: The modules' forward hooks will run too.
        unnamed: Also follow the attributes that no code names.
        longest: A longer container is data, and its items are not looked into.
        shallow: Leave out the globals of installed libraries.
        without: The ids of objects to leave out.

    Attributes:
        places: Each with its contents.
        modules: By id, each with a copy of its `__dict__`. An empty registry is None.
        leaves: By id, the tensors, arrays, generators and foreign objects.
        caches: Functions under `lru_cache`, which cannot be rewound, with their misses.
        met: The ids of the modules, also of those that are left out.
        names: Those of the attributes that the code uses. It sets those in `assigned`.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        *,
        hooks: bool = False,
        unnamed: bool = False,
        longest: int = _MOST_OBJECTS,
        shallow: bool = False,
        without: Collection[int] = (),
    ) -> None:
        self.places: dict[Any, tuple[Place, Any]] = {}
        self.modules: dict[int, tuple[nn.Module, dict[str, Any]]] = {}
        self.leaves: dict[int, Any] = {}
        self.met: set[int] = set()
        self.assigned: set[str] = set()
        self.caches: dict[Any, int] = {}
        self.seen: dict[int, Any] = dict.fromkeys(without)
        self._unnamed, self._shallow, self._queue = unnamed, shallow, list(roots)
        self._longest = longest
        self._hooks, self.names, self._classes = hooks, {"forward"}, set[type]()
        self._assigned_by_the_program: set[str] = set()
        operators = internal("torch._library.custom_ops.OPDEFS")
        # Each with the names that were followed so far.
        self.namespaces: list[tuple[Mapping[str, Any], Any, set[str]]] = [
            ({operator._name: operator for operator in operators.values()}, operators, set())
        ]
        self._of_libraries: list[FunctionType] = []
        self._search()
        for _ in range(_DEEPEST_IN_LIBRARIES):
            functions, self._of_libraries = self._of_libraries, []
            if not functions:
                break
            for function in functions:
                self._visit_function(function)
            self._search()
        if self._of_libraries:  # What they name is not known.
            self._unnamed = True
            self._search()
        del self.namespaces

    def _search(self) -> None:
        self._follow_names()
        while self._queue:
            while self._queue:
                self._visit(self._queue.pop())
            self._follow_names()

    def _follow_names(self) -> None:
        for namespace, owner, followed in self.namespaces:
            names = (namespace.keys() & self.names) - followed
            if is_a(owner, ModuleType) and is_trusted(namespace.get("__name__")):
                names &= self._assigned_by_the_program
            if self._unnamed and owner is None:
                # What is long, and named by no code, is data.
                others = namespace.keys() - followed
                names |= {name for name in others if _length(namespace[name]) <= _LONGEST_UNNAMED}
            followed |= names
            if is_a(owner, ModuleType):
                for name in names:
                    self._add(_Variable(namespace, name))
            else:
                self._queue += [namespace[name] for name in names]

    def _add(self, place: Place, follow: bool = True) -> Any:
        if place.key not in self.places:
            self.places[place.key] = place, (contents := place.read())
            if follow and len(contents) <= self._longest:
                self._follow(contents)
                self._follow(contents.values() if isinstance(contents, dict) else ())
        return self.places[place.key][1]

    def _follow(self, items: Collection[Any]) -> None:
        if not ATOMS.issuperset(map(type, items)):
            self._queue += items

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, nn.Module):
            self.met.add(id(value))
        is_constant = kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, value)))
        if is_constant or id(value) in self.seen:
            return
        self.seen[id(value)] = value
        if len(self.seen) > _MOST_OBJECTS:
            raise Skip("the code reaches more objects than Cockpit can put back after running it")
        if kind in _CONTAINERS:
            self._add(Place(value))
        elif is_a_tracker(value):
            self.leaves[id(value)] = value
        elif kind is FunctionType and _is_in_a_library(value.__code__.co_filename):
            self._of_libraries.append(value)
            # A decorator is no step deeper, and neither is the program's code that it holds.
            self._queue += _cells_of(value)
        elif kind is FunctionType:
            self._visit_function(value)
        elif issubclass(kind, nn.Module):
            self._visit_module(value)
        elif issubclass(kind, (Tensor, np.ndarray, LOCK, *GENERATORS)) or is_foreign(kind):
            self.leaves[id(value)] = value
            self._follow(vars(value).values() if issubclass(kind, Tensor) else ())
            if kind is np.ndarray and value.dtype.hasobject and value.size <= self._longest:
                self._follow(list(value.flat))
        elif issubclass(kind, type):
            if not is_trusted(value.__module__):
                self._visit_class(value)
                self._visit_class(kind)
                self.names |= {"backward"} if hasattr(value, "_backward_cls") else set()
                self._queue += [vars(b).get(n) for b in value.__mro__ for n in _CONSTRUCTORS]
        elif issubclass(kind, ModuleType):
            if not (self._shallow and _is_in_a_library(vars(value).get("__file__"))):
                self.namespaces.append((vars(value), value, set()))
        elif kind is FrameType:
            self._visit_code(value.f_code, value.f_globals)
            self._queue += [] if value.f_locals is value.f_globals else value.f_locals.values()
        else:
            self._visit_object(value)

    def _visit_function(self, function: FunctionType) -> None:
        home = function.__globals__.get("__name__")
        self._visit_code(function.__code__, function.__globals__)
        self._queue += _cells_of(function)
        if not (is_trusted(home) or _is_in_a_library(function.__code__.co_filename)):
            self._queue += [vars(function), function.__kwdefaults__]
            self._add(_Variable(function, "__defaults__"))

    def _visit_code(self, code: CodeType, variables: dict[str, Any]) -> None:
        names = _names_in(code)
        self.names |= names.attributes - _NEVER_RUN
        in_a_library = _is_in_a_library(code.co_filename)
        if is_trusted(variables.get("__name__")) or (in_a_library and self._shallow):
            return
        self._unnamed |= not _BY_COMPUTED_NAME.isdisjoint(names.attributes | names.variables)
        if not in_a_library:
            self.names |= names.texts
            self._assigned_by_the_program |= names.assigned
            for name in names.imports | (names.texts if "sys" in names.variables else set()):
                relative = f"{variables.get('__package__')}.{name}".rstrip(".")
                self._queue += map(sys.modules.get, (name, relative))
            self._queue += map(vars(builtins).get, names.variables - variables.keys())
        self.assigned |= names.assigned
        for name in filter(lambda n: n in variables or n in names.assigned, names.variables):
            # Classes from a library's other files would lead through all of it.
            value: Any = variables.get(name)
            home = str(variables.get("__name__"))
            near = home.partition(".")[0] if is_a(value, ModuleType) else home
            if not (in_a_library and is_a(value, (ModuleType, type))) or _home_of(value).startswith(
                near
            ):
                self._add(_Variable(variables, name))
            elif is_a(value, type) and not is_trusted(value.__module__):
                members = self._add(_ClassAttributes(value), follow=False).values()
                self._queue += [member for member in members if type(member) in _CONTAINERS]

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__[:-1]:
            if base not in self._classes and base is not nn.Module:
                self._classes.add(base)
                trusted = is_trusted(base.__module__)
                members = vars(base) if trusted else self._add(_ClassAttributes(base), follow=False)
                home = sys.modules.get(base.__module__)
                is_own = not (trusted or _is_in_a_library(home and vars(home).get("__file__")))
                self.namespaces.append((members, None if is_own else base, set(_NEVER_RUN)))
                self._queue += [] if trusted else map(members.get, _special_methods(base))

    def _visit_module(self, module: nn.Module) -> None:
        self.modules[id(module)] = module, (state := dict(vars(module)))
        if is_a(module, torch.jit.ScriptModule):
            return
        registries = state.keys() & MODULE_REGISTRIES
        for name in registries:
            state[name] = state[name].copy() if state[name] else None
        for name in (*MODULE_CONTENTS, *(FORWARD_HOOKS if self._hooks else ())):
            self._queue += (state[name] or {}).values()
        self._queue += [value for value in state.values() if is_a(value, Tensor)]
        self.namespaces.append((state, None, registries))
        self._visit_class(type(module))

    def _visit_object(self, value: Any) -> None:
        kind: Any = type(value)
        home = str(kind.__module__)
        if home.startswith(FSDP2):
            return  # None of its code runs in a sandbox.
        if issubclass(kind, (tuple, frozenset, MappingProxyType)):
            if len(value) <= self._longest:
                self._follow(list(value.values()) if kind is MappingProxyType else value)
        elif issubclass(kind, _CONTAINERS):
            self._add(Place(value))
            self._queue.append(value.default_factory if issubclass(kind, defaultdict) else None)
        elif kind is ContextVar:
            self._add(_ContextVariable(value))
        elif kind is CellType:
            self._add(_Variable(value, "cell_contents"))
        elif issubclass(kind, (*METHODS, staticmethod, classmethod)):
            self._queue += [getattr(value, name, None) for name in ("__self__", "__func__")]
        elif kind is property:
            self._queue += [value.fget, value.fset]
        elif issubclass(kind, partial):
            self._queue += [value.func, value.args, value.keywords]
        elif kind is _LRU_CACHE:
            self.caches[value] = value.cache_info().misses
            # Its table is Python's to keep. What it returns is the program's.
            for held in gc.get_referents(value):
                self._queue += held.values() if type(held) is dict else [held]
        elif kind in (methodcaller, attrgetter):
            self._unnamed = True
        elif home == "torch._ops":
            self.names.add(value.__name__.partition(".")[0] if callable(value) else "")
        elif issubclass(kind, weakref.ref):
            self._queue.append(value())
        trusted = is_trusted(home)
        is_stateless = (
            trusted and home.partition(".")[0] in _STATELESS and kind is not threading.local
        )
        if is_stateless or (trusted and issubclass(kind, enum.Enum)) or home == "torch._ops":
            return
        self._visit_class(kind)
        for name in slots_of(kind):
            self._add(_Variable(value, name))
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            get = threading.local if issubclass(kind, threading.local) else object
            place = Place(get.__getattribute__(value, "__dict__"))
            # What a library does with its own attributes is not searched for names.
            attributes = self._add(place, follow=trusted)
            owner = kind if home.startswith(_ONLY_BY_NAME) else None
            self.namespaces += [] if trusted else [(attributes, owner, set())]
