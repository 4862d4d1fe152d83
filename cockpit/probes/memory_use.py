"""What holds the memory: the process, the tensors that Python can reach, its objects and CUDA."""

import gc
import tracemalloc
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from cockpit import text
from cockpit.arguments import whole_number
from cockpit.checks.moments import ProbeResult, has_values, shape_of
from cockpit.probes.messages import announced

_OWN_FILES = (str(Path(__file__).parent), str(Path(psutil.__file__).parent), tracemalloc.__file__)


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


def _census() -> tuple[list[TensorGroup], int]:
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


class Allocation(NamedTuple):
    """The memory that Python and NumPy hold for one line of code."""

    line: str
    bytes: int


class CudaMemory(NamedTuple):
    """Bytes, by PyTorch's allocator. `peak` is the most allocated since its last reset."""

    allocated: int
    reserved: int
    peak: int


@dataclass(repr=False)
class Memory(ProbeResult):
    """Memory in use, in bytes. The lists are complete, the largest first.

    Attributes:
        process: The resident size of the process.
        tensors: Those that Python can reach, and their gradients. It misses what only C++ holds.
        with_graph: How many of them keep an autograd graph alive.
        python: By line of code. None while `tracemalloc` is off.
        cuda: For each device on which this process holds memory.
    """

    process: int
    tensors: list[TensorGroup]
    with_graph: int
    python: list[Allocation] | None
    cuda: dict[str, CudaMemory]
    top: int = 5

    _sign = ""

    @property
    def tensor_bytes(self) -> dict[str, int]:
        """The tensors' total on each device."""
        totals: Counter[str] = Counter()
        for group in self.tensors:
            totals[group.device] += group.bytes
        return dict(totals)

    def __repr__(self) -> str:
        sign, rows = self._sign, [("process", self.process, "resident")]
        for device, total in self.tensor_bytes.items():
            rows.append((f"tensors on {device}", total, ""))
            groups = [group for group in self.tensors if group.device == device][: self.top]
            rows += [("", g.bytes, f"{g.tensors:{sign},} x {g.outline}") for g in groups]
        for device, use in self.cuda.items():
            rest = f"{text.size(use.reserved, sign)} reserved, peak {text.size(use.peak, sign)}"
            rows.append((device, use.allocated, f"allocated, {rest}"))
        if self.python is not None:
            rows.append(("Python", sum(one.bytes for one in self.python), "traced"))
            rows += [("", one.bytes, one.line) for one in self.python[: self.top]]
        lines = [text.table([(a, text.size(n, sign), b) for a, n, b in rows], right=[1])]
        if self.with_graph:
            lines.append(f"Tensors that keep a graph alive: {self.with_graph:{sign},}")
        if self.python is None:
            lines.append("For Python's allocations, use memory_growth() or tracemalloc.start().")
        return "\n".join(lines)


def _allocations() -> list[Allocation] | None:
    if not tracemalloc.is_tracing():
        return None
    lines = tracemalloc.take_snapshot().statistics("lineno")
    found = (Allocation(str(line.traceback[0]), line.size) for line in lines)
    return [one for one in found if not one.line.startswith(_OWN_FILES)]


def _cuda() -> dict[str, CudaMemory]:
    cuda = torch.cuda
    return {
        f"cuda:{i}": CudaMemory(
            cuda.memory_allocated(i), cuda.memory_reserved(i), cuda.max_memory_allocated(i)
        )
        for i in range(cuda.device_count() if cuda.is_initialized() else 0)
        if cuda.max_memory_reserved(i)
    }


def _measured(top: int) -> Memory:
    resident = psutil.Process().memory_info().rss
    return Memory(resident, *_census(), _allocations(), _cuda(), top)


def memory(top: int = 5, *, quiet: bool = False) -> Memory:
    """Report the memory of the process, its tensors, Python's largest allocations and CUDA.

    Args:
        top: How many kinds of tensor, and lines of code, to show.
        quiet: Log nothing.
    """
    return announced(_measured(whole_number(top, "top", 0)), quiet)


class MemoryGrowth(Memory):
    """A context manager. After its block, the fields of `Memory` hold what the block added."""

    _sign = "+"

    def __init__(self, top: int, quiet: bool) -> None:
        super().__init__(0, [], 0, [], {}, top)
        self._quiet = quiet

    def __enter__(self) -> "MemoryGrowth":
        self._before, self._traces = _measured(self.top), not tracemalloc.is_tracing()
        if self._traces:
            tracemalloc.start()
        return self

    def __exit__(self, *_: Any) -> None:
        try:
            before, after = self._before, _measured(self.top)
        finally:
            if self._traces:
                tracemalloc.stop()
        self.process = after.process - before.process
        self.with_graph = after.with_graph - before.with_graph
        self.tensors = [TensorGroup(*row) for row in _changes(before.tensors, after.tensors, 2)]
        self.python = [Allocation(*row) for row in _changes(before.python, after.python, 1)]
        self.cuda = {
            device: CudaMemory(
                *(a - b for a, b in zip(use, before.cuda.get(device, (0, 0, 0)), strict=True))
            )
            for device, use in after.cuda.items()
        }
        announced(self, self._quiet)


def _changes(before: Any, after: Any, keys: int) -> list[tuple[Any, ...]]:
    """Of rows with `keys` labels and then numbers, the last of which is the size."""
    change: dict[tuple[Any, ...], list[int]] = {}
    for sign, rows in ((-1, before), (1, after)):
        for row in rows or ():
            sums = change.setdefault(row[:keys], [0] * (len(row) - keys))
            sums[:] = [total + sign * value for total, value in zip(sums, row[keys:], strict=True)]
    changed = [(*key, *sums) for key, sums in change.items() if any(sums)]
    return sorted(changed, key=lambda row: -abs(row[-1]))


def memory_growth(top: int = 5, *, quiet: bool = False) -> MemoryGrowth:
    """Report what a `with` block leaves behind. It traces Python's allocations, which is slow.

    Args:
        top: How many kinds of tensor, and lines of code, to show.
        quiet: Log nothing.
    """
    return MemoryGrowth(whole_number(top, "top", 0), quiet)
