"""The tensors that Python can reach, by the memory that they hold."""

import gc
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cockpit import text
from cockpit.checks.contents import has_values, shape_of


class TensorGroup(NamedTuple):
    """Tensors alike in device, type and shape. `bytes` is the size of their storages."""

    device: str
    outline: str
    tensors: int
    bytes: int


def _parts(tensor: Tensor) -> list[Tensor]:
    """The dense tensors in which it keeps its data."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for one in inner if isinstance(one, Tensor) for part in _parts(one)]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor]


def _reachable() -> Iterator[Tensor]:
    # `isinstance` would ask each object for its `__class__`, which sets off lazy proxies.
    for candidate in gc.get_objects():
        if issubclass(type(candidate), Tensor) and has_values(candidate):
            yield candidate
            if candidate.is_leaf and candidate.grad is not None:
                yield candidate.grad


def census() -> tuple[list[TensorGroup], int]:
    """The groups, and how many tensors keep a graph alive. A storage counts once, views or not."""
    gc.collect()
    storages: dict[tuple[str, int], tuple[int, str, int]] = {}
    with_graph = 0
    for tensor in _reachable():
        with_graph += tensor.grad_fn is not None
        try:
            outline = text.typed_shape(tensor.dtype, shape_of(tensor))
            for storage in (part.untyped_storage() for part in _parts(tensor)):
                if storage.device.type != "meta" and storage.nbytes():
                    key = (str(storage.device), storage.data_ptr())
                    entry = (tensor.numel(), outline, storage.nbytes())
                    storages[key] = max(entry, storages.get(key, entry))
        except (RuntimeError, NotImplementedError):
            continue  # a wrapper of vmap's or of the compiler's, which has no storage
    counts: Counter[tuple[str, str]] = Counter()
    sizes: Counter[tuple[str, str]] = Counter()
    for (device, _), (_, outline, size) in storages.items():
        counts[device, outline] += 1
        sizes[device, outline] += size
    return [TensorGroup(*key, counts[key], size) for key, size in sizes.most_common()], with_graph
