"""Everything that the user's loader, model or loss could change when it runs."""

import dis
import io
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data.dataloader import _BaseDataLoaderIter

_MAX_DEPTH = 10
# A longer container is data, and its items are not looked into.
_LONGEST_SEARCHED = 64
_ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None)})
_SIGNS_OF_THREADS = (type(threading.Lock()), type(threading.RLock()), threading.Thread)
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OUR_DATA = ("cockpit.data", "cockpit.drills", "cockpit.runners")


class Global(NamedTuple):
    """A global variable that the user's code names."""

    namespace: dict[str, Any]
    name: str


def is_a(value: Any, kinds: Any) -> bool:
    """Unlike `isinstance`, this runs no code of a proxy's or a lazy object's."""
    return issubclass(type(value), kinds)


def reachable(roots: Iterable[Any]) -> list[Any]:
    """The objects behind attributes, short containers, closures and named globals."""
    found: dict[int, Any] = {}
    queue = deque((root, 0) for root in roots)
    while queue:
        value, depth = queue.popleft()
        if type(value) in _ATOMS or id(value) in found:
            continue
        found[id(value)] = value
        if is_a(value, nn.Module):
            queue.extend((child, depth) for child in value.children())
            queue.extend((weight, depth) for weight in value.parameters(recurse=False))
        if depth < _MAX_DEPTH:
            queue.extend((part, depth + 1) for part in _parts(value))
    return list(found.values())


def has_plain_state(value: Any) -> bool:
    """Whether the object is its `__dict__`, and no other thread is likely to write to that."""
    home = str(type(value).__module__)
    if home.partition(".")[0] in sys.stdlib_module_names and not is_a(value, SimpleNamespace):
        return False
    if home.startswith("cockpit.") and not home.startswith(_OUR_DATA):
        return False
    if is_a(value, (type, ModuleType, Tensor, _BaseDataLoaderIter)):
        return False
    if not type(value).__dictoffset__:
        return False
    return not any(is_a(item, _SIGNS_OF_THREADS) for item in vars(value).values())


def cannot_rewind(value: Any) -> bool:
    """Whether this is an iterator that hides its position."""
    return is_a(value, Iterator) and not is_a(value, io.IOBase) and not has_plain_state(value)


def _parts(value: Any) -> Iterator[Any]:
    if is_a(value, Global):
        yield value.namespace[value.name]
    elif is_a(value, (list, tuple, set, deque, dict)):
        if len(value) <= _LONGEST_SEARCHED:
            yield from list(dict.values(value) if is_a(value, dict) else value)
    elif is_a(value, MethodType):
        yield from (value.__self__, value.__func__)
    elif is_a(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif is_a(value, FunctionType):
        yield from filter(_is_filled, value.__closure__ or ())
        if _is_the_users(value):
            yield from value.__defaults__ or ()
            named = _globals_named(value.__code__) & value.__globals__.keys()
            yield from (Global(value.__globals__, name) for name in sorted(named))
    elif is_a(value, CellType):
        yield value.cell_contents
    if has_plain_state(value):
        yield from list(vars(value).values())
        kind: Any = type(value)
        yield from _methods(kind)


def _is_filled(cell: CellType) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:
        return False


def _is_the_users(function: FunctionType) -> bool:
    return not function.__code__.co_filename.startswith((*_LIBRARIES, "<frozen"))


@lru_cache(maxsize=256)
def _methods(kind: Any) -> tuple[FunctionType, ...]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return tuple(m for m in members if is_a(m, FunctionType) and _is_the_users(m))


@lru_cache(maxsize=1024)
def _globals_named(code: CodeType) -> frozenset[str]:
    names = {op.argval for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL")}
    inner = (_globals_named(const) for const in code.co_consts if isinstance(const, CodeType))
    return frozenset(names.union(*inner))
