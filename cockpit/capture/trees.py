"""Tensors inside whatever a model takes and returns."""

import copy
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_MAX_DEPTH = 6
_OPAQUE = (nn.Module, type, FunctionType, MethodType, ModuleType)


def map_tensors(tree: Any, change: Callable[[Tensor], Any], depth: int = _MAX_DEPTH) -> Any:
    """A copy with `change` applied to each tensor. Parts that come back the same are shared."""
    if isinstance(tree, Tensor):
        return change(tree)
    if depth == 0 or isinstance(tree, _OPAQUE):
        return tree
    if isinstance(tree, (list, tuple)):
        items = [map_tensors(item, change, depth - 1) for item in tree]
        if all(new is old for new, old in zip(items, tree, strict=True)):
            return tree
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    fields = tree if isinstance(tree, dict) else getattr(tree, "__dict__", {})
    mapped = {key: map_tensors(value, change, depth - 1) for key, value in fields.items()}
    changed = {key: value for key, value in mapped.items() if value is not fields[key]}
    if not changed:
        return tree
    twin = copy.copy(tree)
    target = twin if isinstance(tree, dict) else vars(twin)
    for key, value in changed.items():
        target[key] = value
    return twin


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors, in the order in which `map_tensors` meets them."""
    if isinstance(tree, Tensor):
        return [tree]
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(tree, collect)
    return found
