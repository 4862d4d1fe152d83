"""Between a program's values, plain Python data, and what strict JSON can hold."""

import math
import os
from collections.abc import Mapping
from typing import Any

MAX_DEPTH = 32
"""How deep lists and dicts may nest in one value."""

TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"

_SCALARS = frozenset({float, int, str, bool, type(None)})
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def plain(value: Any) -> Any:
    """Copy `value` into dicts, lists, strings, numbers, booleans and None.

    Tensors and NumPy values go through `tolist()`, tuples become lists, and paths and integer
    keys become strings. Non-finite floats stay floats.

    Raises:
        TypeError: The value holds something else, or nests too deeply.
    """
    return _plain(value, MAX_DEPTH)


def _plain(value: Any, depth: int) -> Any:
    if type(value) in _SCALARS:
        return value
    if depth == 0:
        raise TypeError(f"cannot log a value that is {TOO_DEEP} or contains itself")
    if isinstance(value, list | tuple | range):
        if _SCALARS.issuperset(map(type, value)):
            return list(value)
        return [_plain(item, depth - 1) for item in value]
    if isinstance(value, Mapping):
        return {_plain_key(key): _plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, str):
        return str.__str__(value)  # `str()` of an enum member would give its name.
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if hasattr(value, "tolist"):
        return _plain(_unpack_array(value), depth)
    raise TypeError(
        f"cannot log a value of type {type(value).__name__}: "
        "use numbers, strings, tensors, arrays, lists or dicts"
    )


def _unpack_array(array: Any) -> Any:
    try:
        items = array.tolist()
        # NumPy's long double has no Python twin, and returns itself.
        return float(items) if type(items) is type(array) else items
    except Exception as error:
        raise TypeError(f"cannot log this {type(array).__name__}: {error}") from error


def _plain_key(key: Any) -> str:
    name = _plain(key, 1)
    if not isinstance(name, str | int):
        raise TypeError(f"cannot log a dict with a key of type {type(key).__name__}")
    return str(name)


def spell_non_finite(value: Any) -> Any:
    """Replace the floats that JSON lacks with "NaN", "Infinity" and "-Infinity"."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, list):
        return [spell_non_finite(item) for item in value]
    if isinstance(value, dict):
        return {key: spell_non_finite(item) for key, item in value.items()}
    return value


def restore_non_finite(value: Any, depth: int = MAX_DEPTH) -> Any:
    """Undo `spell_non_finite`.

    Raises:
        ValueError: The value nests too deeply.
        OverflowError: It holds an integer beyond the range of floats.
    """
    kind = type(value)
    if kind is str:
        return _NON_FINITE.get(value, value)
    if kind is int:
        float(value)
    if kind is not list and kind is not dict:
        return value
    if depth == 0:
        raise ValueError(f"a value is {TOO_DEEP}")
    if kind is dict:
        return {key: restore_non_finite(item, depth - 1) for key, item in value.items()}
    if is_numbers(value):
        return value
    return [restore_non_finite(item, depth - 1) for item in value]


def is_numbers(value: Any) -> bool:
    """Whether `value` is a flat list of numbers."""
    if type(value) is not list:
        return False
    try:
        sum(value, 0.0)  # Many times faster than a look at each item.
    except TypeError:
        return False
    return True
