"""A tensor that has no memory, and is gathered from the ranks for each operation that reads it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.shards import Shards
from cockpit.errors import Skip
from cockpit.internals import internal

tree_map_only = internal("torch.utils._pytree.tree_map_only")
_CONVERSION = torch.ops.aten._to_copy.default


class Gathered(Tensor):
    """Its views and conversions have no memory either, so neither has a graph that saves them.

    Args:
        outline: A tensor on the meta device that is laid out like it.
        fetch: Gives its values.
    """

    outline: Tensor
    fetch: Callable[[], Tensor]
    __torch_function__ = internal("torch._C._disabled_torch_function_impl")

    @staticmethod
    def __new__(cls, outline: Tensor, device: torch.device, fetch: Callable[[], Tensor]) -> Any:
        layout = outline.shape, outline.stride(), outline.storage_offset()
        tensor = Tensor._make_wrapper_subclass(cls, *layout, dtype=outline.dtype, device=device)
        tensor.outline, tensor.fetch = outline, fetch
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, cls):
            stays = func is _CONVERSION and kwargs.get("device") in (None, first.device)
            if func.is_view or stays:
                return first._derived(func, args[1:], kwargs)
            if (alias := func._schema.arguments[0].alias_info) and alias.is_write:
                raise Skip("the model writes to a weight as it runs, and is too large to gather")
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.fetch(), (args, kwargs))
        return func(*args, **kwargs)

    def _derived(self, func: Any, args: Any, kwargs: Any) -> Any:
        outlines = func(self.outline, *args, **{k: v for k, v in kwargs.items() if k != "device"})
        fetch = partial(_apply, func, self.fetch, args, kwargs)
        if isinstance(outlines, Tensor):
            return Gathered(outlines, self.device, fetch)
        return [Gathered(o, self.device, partial(_pick, fetch, i)) for i, o in enumerate(outlines)]


def _apply(func: Any, fetch: Callable[[], Tensor], args: Any, kwargs: Any) -> Any:
    return func(fetch(), *args, **kwargs)


def _pick(fetch: Callable[[], Any], index: int) -> Tensor:
    return fetch()[index]


def on_demand(vector: Shards) -> list[Tensor]:
    """Its whole tensors."""
    outlines = (torch.empty(t.shape, dtype=t.dtype, device="meta") for t in vector.outline)
    places = enumerate(zip(outlines, vector.division.devices, strict=True))
    return [Gathered(outline, device, partial(vector.whole, i)) for i, (outline, device) in places]
