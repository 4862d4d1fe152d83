"""What holds the memory: the process, its tensors, Python's objects and CUDA."""

import tracemalloc
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from cockpit import text
from cockpit.arguments import whole_number
from cockpit.checks.summary import ProbeResult
from cockpit.probes.live_tensors import TensorGroup, census
from cockpit.probes.messages import announced

_OWN_FILES = (str(Path(__file__).parent), str(Path(psutil.__file__).parent), tracemalloc.__file__)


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
    return Memory(resident, *census(), _allocations(), _cuda(), top)


def memory(top: int = 5, *, quiet: bool = False) -> Memory:
    """ProbeResult the memory of the process, its tensors, Python's largest allocations and CUDA.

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
    """ProbeResult what a `with` block leaves behind. It traces Python's allocations, which is slow.

    Args:
        top: How many kinds of tensor, and lines of code, to show.
        quiet: Log nothing.
    """
    return MemoryGrowth(whole_number(top, "top", 0), quiet)
