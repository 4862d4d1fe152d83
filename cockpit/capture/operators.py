"""Stand between the user's code and PyTorch's kernels, for what no copy of its state can cover."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from cockpit import limits
from cockpit.capture.snapshot import memory_of
from cockpit.capture.trees import tensors_in
from cockpit.draws import Draws
from cockpit.randomness import RandomState


@cache
def _written(operator: Any) -> list[tuple[int, str]]:
    """The arguments whose values an operator changes."""
    arguments = () if torch.Tag.inplace_view in operator.tags else operator._schema.arguments
    return [(i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write]


@cache
def _allocates(operator: Any) -> bool:
    is_a_view = "unsafe" in operator.name() or "lift_fresh" in operator.name()
    return not is_a_view and all(result.alias_info is None for result in operator._schema.returns)


class Operators(Draws):
    """On this thread, random operators draw from generators of their own, and writes are undone.

    Args:
        owned: The memory of tensors that may be written to.
    """

    def __init__(self, start: RandomState, owned: set[int]) -> None:
        super().__init__(start)
        self._owned = owned
        self._overwritten: dict[Any, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with super().active():
                yield
        finally:
            self._undo()

    def _undo(self) -> None:
        with limits.Limits().applied():  # An outer sandbox must not abandon this.
            while self._overwritten:
                tensor, values = self._overwritten.popitem()[1]
                tensor.data.copy_(values)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        for position, name in _written(func):
            for tensor in tensors_in(args[position] if position < len(args) else kwargs.get(name)):
                self._keep(tensor)
        result = super()._run(func, args, kwargs)
        if _allocates(func):
            self._owned.update(map(memory_of, tensors_in(result)))
        return result

    def _keep(self, tensor: Tensor) -> None:
        if (memory := memory_of(tensor)) not in self._owned:
            part = (
                (tensor.storage_offset(), *tensor.shape, *tensor.stride())
                if memory != id(tensor)
                else ()
            )
            if (memory, part) not in self._overwritten:
                self._overwritten[memory, part] = tensor.detach(), tensor.detach().clone()
