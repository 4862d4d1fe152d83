"""Tensors inside whatever a model takes and returns."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from types import FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_MAX_DEPTH = 6
_OPAQUE = (nn.Module, type, FunctionType, MethodType, ModuleType, str, int, float, type(None))


@cache
def slots_of(kind: type) -> dict[str, Any]:
    """The descriptors of a class's `__slots__`, by name."""
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return {n: m for some in members for n, m in some if isinstance(m, MemberDescriptorType)}


def children(tree: Any) -> Mapping[Any, Any]:
    """The items of a sequence or mapping, or an object's fields."""
    if isinstance(tree, _OPAQUE):
        return {}
    if isinstance(tree, (list, tuple)):
        return dict(enumerate(tree))
    if isinstance(tree, (dict, MappingProxyType)):
        return tree
    kind: Any = type(tree)
    slots = {name: getattr(tree, name) for name in slots_of(kind) if hasattr(tree, name)}
    return {**getattr(tree, "__dict__", {}), **slots}


def with_children(tree: Any, changed: Mapping[Any, Any]) -> Any:
    """A copy in which some of the `children` are others."""
    if isinstance(tree, (list, tuple)):
        items = [changed.get(index, item) for index, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, MappingProxyType):
        return MappingProxyType({**tree, **changed})
    twin = copy.copy(tree)
    for key, value in changed.items():
        if isinstance(twin, dict):
            twin[key] = value
        else:
            object.__setattr__(twin, key, value)
    return twin


def map_tensors(tree: Any, change: Callable[[Tensor], Any], depth: int = _MAX_DEPTH) -> Any:
    """A copy with `change` applied to each tensor. Parts that come back the same are shared."""
    if isinstance(tree, Tensor):
        return change(tree)
    parts = children(tree).items() if depth else ()
    mapped = ((key, old, map_tensors(old, change, depth - 1)) for key, old in parts)
    changed = {key: new for key, old, new in mapped if new is not old}
    return with_children(tree, changed) if changed else tree


def tensors_in(tree: Any, depth: int = _MAX_DEPTH) -> list[Tensor]:
    """The tensors, in the order in which `map_tensors` meets them."""
    if isinstance(tree, Tensor):
        return [tree]
    parts = children(tree).values() if depth else ()
    return [tensor for part in parts for tensor in tensors_in(part, depth - 1)]


def lengths_in(value: Any) -> tuple[int, ...]:
    """Those of the tensors, if this is a list that has nothing else."""
    is_a_list = type(value) in (list, tuple) and all(
        isinstance(t, Tensor) and t.ndim for t in value
    )
    return tuple(map(len, value)) if is_a_list else ()


def named_tensors(
    tree: Any, path: str = "", depth: int = _MAX_DEPTH
) -> Iterator[tuple[str, Tensor]]:
    """With paths such as `images[0].mask`."""
    if isinstance(tree, Tensor):
        yield path, tree
        return
    is_sequence = isinstance(tree, (list, tuple))
    for key, part in (
        (tree if isinstance(tree, Mapping) else children(tree)).items() if depth else ()
    ):
        if is_sequence and not hasattr(tree, "_fields"):
            yield from named_tensors(part, f"{path}[{key}]", depth - 1)
        else:
            name = tree._fields[key] if is_sequence else key
            yield from named_tensors(part, f"{path}.{name}" if path else str(name), depth - 1)


def named_arguments(
    args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    yield from named_tensors(args[0] if len(args) == 1 else args, "input")
    yield from named_tensors(kwargs)
