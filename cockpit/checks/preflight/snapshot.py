"""Put the user's objects back as they were: generators, counters, orders shuffled in place."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CellType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cockpit.capture.randomness import OwnGenerators, randomness_kept
from cockpit.checks.preflight.reach import Global, has_plain_state, is_a

_ARRAY_BYTES = 2**27


class Snapshot:
    """The state of some objects, and of every global generator."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._objects = list(objects)
        self._undo: list[Callable[[], Any]] = []
        arrays = sorted(filter(_is_plain_array, self._objects), key=lambda array: array.nbytes)
        room = _ARRAY_BYTES
        for array in arrays:
            if (room := room - array.nbytes) >= 0:
                saved = array.clone() if isinstance(array, Tensor) else array.copy()
                self._undo.append(partial(_refill_array, array, saved))
        for value in self._objects:
            self._note(value)

    @contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(randomness_kept(_accelerators(self._objects)))
            stack.enter_context(OwnGenerators(self._objects).rewound())
            stack.callback(self._restore)
            yield

    def _restore(self) -> None:
        for undo in self._undo:
            undo()

    def _note(self, value: Any) -> None:
        if is_a(value, Global):
            namespace, name = value
            self._undo.append(partial(namespace.__setitem__, name, namespace[name]))
        elif is_a(value, CellType):
            self._undo.append(partial(setattr, value, "cell_contents", value.cell_contents))
        elif is_a(value, dict):
            self._undo.append(partial(_refill_dict, value, dict(value)))
        elif is_a(value, (list, set, deque)):
            self._undo.append(partial(_refill, value, list(value)))
        if has_plain_state(value):
            self._undo.append(partial(_refill_dict, vars(value), dict(vars(value))))


def _accelerators(objects: list[Any]) -> set[torch.device]:
    devices = {value.device for value in objects if is_a(value, Tensor)}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    return devices


def _is_plain_array(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.flags.writeable and not value.dtype.hasobject
    if type(value) is not Tensor or value.requires_grad:
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_nested)


def _refill_array(array: Any, saved: Any) -> None:
    # A write would count as a new version, which a graph that holds the tensor refuses.
    if array.shape == saved.shape and ((array != saved) & (saved == saved)).any():
        array[...] = saved


def _same(now: Any, saved: Any) -> bool:
    return len(now) == len(saved) and all(map(operator.is_, now, saved))


def _refill_dict(mapping: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if not (_same(mapping.keys(), saved.keys()) and _same(mapping.values(), saved.values())):
        mapping.clear()
        for key, value in saved.items():
            mapping[key] = value


def _refill(container: Any, saved: list[Any]) -> None:
    if not _same(container, saved):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)
