"""Any value of a setting as plain data. No `repr` is taken, since one may hold a path or a key."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence, Set
from enum import Enum
from itertools import islice
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

HIDDEN = "<hidden>"

_DEEPEST, _MOST_VALUES, _MOST_ELEMENTS, _LONGEST_TEXT = 8, 4096, 64, 1000
_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|secret|credential|webhook|authorization|cookie|apikey"
    r"|(?<![a-z])(token|key|auth|pwd|pass|dsn)s?(?![a-z])"
)
_URL = re.compile(r"(://)(?:[^/\s]*@)?([^?#\s]*)\S*")
_WORD = re.compile(r"[\w.+ -]{0,32}")


def own_settings(given: Any) -> dict[str, Any] | None:
    """The value of `settings=`."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise TypeError(
            f"settings= must be a dict, such as {{'dropout': 0.1}}, got {type(given).__name__}"
        )
    found: dict[str, Any] = _Conversion(is_given=True).mapping(given, 0, False)
    return found


def hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    """Nobody chose these for the log, so of their texts only short words are kept."""
    return _Conversion(is_given=False).mapping(group, 0, False)


class _Conversion:
    def __init__(self, is_given: bool) -> None:
        self._is_given, self._room = is_given, _MOST_VALUES

    def mapping(self, given: Mapping[Any, Any], depth: int, is_secret: bool) -> dict[str, Any]:
        found = {}
        for key in islice(given, _MOST_VALUES):
            name = str(self.value(key, _DEEPEST, False))
            words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
            hides = is_secret or bool(_SECRET_NAME.search(words))
            try:
                found[name] = self.value(given[key], depth + 1, hides)
            except Exception:  # A configuration may resolve its values only when they are read.
                found[name] = "<unreadable>"
        return found

    def value(self, value: Any, depth: int, is_secret: bool) -> Any:
        self._room -= 1
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, Enum):
            return value.name
        if isinstance(value, Integral) and abs(int(value)).bit_length() <= 256:
            return int(value)
        if isinstance(value, Real) and not isinstance(value, Integral):
            return float(value)
        if isinstance(value, str | os.PathLike):
            return HIDDEN if is_secret else self._text(os.fsdecode(value))
        if isinstance(value, torch.dtype | torch.device):
            return str(value).removeprefix("torch.")
        if depth < _DEEPEST and self._room > 0:
            if isinstance(value, torch.Tensor | np.ndarray | np.generic):
                if np.prod(tuple(value.shape)) <= _MOST_ELEMENTS:
                    return self.value(value.tolist(), depth + 1, is_secret)
            elif isinstance(value, Mapping):
                return self.mapping(value, depth, is_secret)
            elif self._is_given and dataclasses.is_dataclass(type(value)):
                shown = (field.name for field in dataclasses.fields(value) if field.repr)
                return self.mapping({n: getattr(value, n) for n in shown}, depth, is_secret)
            elif self._is_a_short_list(value):
                items = [self.value(item, depth + 1, is_secret) for item in value]
                return sorted(items, key=str) if isinstance(value, Set) else items
        is_named = isinstance(value, type | type(len) | type(own_settings))
        return f"<{(value if is_named else type(value)).__name__}>"

    def _is_a_short_list(self, value: Any) -> bool:
        is_a_list = isinstance(value, Sequence | Set) and not isinstance(
            value, bytes | bytearray | memoryview
        )
        return is_a_list and len(value) <= (self._room if self._is_given else _MOST_ELEMENTS)

    def _text(self, text: str) -> str:
        if not self._is_given:
            return str.__str__(text) if _WORD.fullmatch(text) else HIDDEN
        # An address may carry a password before its host, and a signature in its query.
        return _URL.sub(r"\1\2", text)[:_LONGEST_TEXT]
