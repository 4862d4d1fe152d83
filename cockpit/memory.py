"""How much memory the job needs for itself, and how much that leaves."""

import ctypes
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from cockpit.errors import OutOfMemory, is_failed_allocation

HOST = torch.device("cpu")
_LARGE_MODEL = 2**25
# As the heap fragments, a job's peak differs by this much from step to step.
_FRAGMENTATION = 0.05
_OWN_CGROUPS = Path("/proc/self/cgroup")
# By the controller that it names: folder, limits, usage, and the cache within it.
_CGROUPS = {
    "": ("/sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", "inactive_file"),
    "memory": (
        "/sys/fs/cgroup/memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


@cache
def _process(_pid: int) -> psutil.Process:
    return psutil.Process()


@cache
def _cgroup_limits() -> list[tuple[Path, str, str, str]]:
    """Those that are set, on this process's groups or on any above them."""
    found = []
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controller, group = line.split(":", 2)
            root, limits, *others = _CGROUPS.get(controller, ("", (), "", ""))
            for path in (Path(group), *Path(group).parents):
                for limit in limits:
                    with suppress(OSError, ValueError):  # "max" is none
                        if int(Path(f"{root}{path}", limit).read_text()) < 2**60:
                            found.append((Path(f"{root}{path}"), limit, *others))
    return found  # type: ignore[return-value]


def _free_on_the_host() -> Iterator[float]:
    """Under each limit. The ranks on one machine share all but a process's own."""
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    yield psutil.virtual_memory().available / sharers
    for folder, limit, usage, cached in _cgroup_limits():
        with suppress(OSError, ValueError):
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            taken = int((folder / usage).read_text()) - int(stats.get(cached, 0))
            yield (int((folder / limit).read_text()) - taken) / sharers
    if sys.platform == "linux":
        process = _process(os.getpid())
        info = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_DATA, info.data), (psutil.RLIMIT_AS, info.vms)):
            if (most := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield most - taken


def _allocator(device: torch.device) -> Any:
    """The module of a device that counts its memory as CUDA does, or None."""
    module = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
    return module if hasattr(module, "get_per_process_memory_fraction") else None


def free(device: torch.device) -> float:
    """Infinite where the device does not tell."""
    if module := _allocator(device):
        unused, total = module.mem_get_info(device)
        granted = total * module.get_per_process_memory_fraction(device)
        return min(unused + module.memory_reserved(device), granted) - used(device)
    # Apple's GPUs use the host's memory.
    return min(_free_on_the_host()) if device.type in ("cpu", "mps") else math.inf


def used(device: torch.device) -> int:
    if module := _allocator(device):
        return module.memory_allocated(device)
    return _process(os.getpid()).memory_info().rss if device.type in ("cpu", "mps") else 0


def peak(device: torch.device) -> int:
    """The most that was ever used. It is never reset here, since the program may read it too."""
    if module := _allocator(device):
        return module.max_memory_allocated(device)
    if device.type not in ("cpu", "mps"):
        return 0
    if sys.platform == "win32":
        return _process(os.getpid()).memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


@cache
def _malloc_trim() -> Callable[[int], int] | None:
    try:
        return ctypes.CDLL(None).malloc_trim
    except (OSError, AttributeError, TypeError):
        return None  # not glibc


def trim() -> None:
    """glibc keeps the holes that small tensors leave, and large tensors cannot use them."""
    if (malloc_trim := _malloc_trim()) is not None:
        malloc_trim(0)


def release_free_memory(weights: Iterable[torch.Tensor]) -> None:
    """For a smaller model, touching the pages again would cost more than the memory is worth."""
    if sum(weight.numel() for weight in weights if weight.is_cpu) >= _LARGE_MODEL:
        trim()


class Headroom:
    """What the job's own peak leaves free on one device. Cockpit takes half of that at most.

    Attributes:
        job_peak: A forecast at first, and what was seen once `is_known`.
        own_peak: The highest that Cockpit's work took the process to.
        refused: The least need for which a reservation has failed.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_known = device, False
        self.job_peak, self.own_peak = 0, 0
        self._at_first, self._mark = used(device), peak(device)
        self._granted, self.refused = 0.0, math.inf

    def forecast_the_job(self, ahead: int) -> None:
        """Before a backward pass, which may take as much again as the forward pass took."""
        now = used(self.device)
        grown = 0 if self.job_peak else max(now - self._at_first, 0)
        self.job_peak, self.is_known = max(self.job_peak, now + grown + ahead), False

    def note_peak(self, is_the_jobs: bool, covers_a_step: bool) -> None:
        """Say whose doing it is if the peak has risen since the last call."""
        before, self._mark = self._mark, peak(self.device)
        if self._mark > before and is_the_jobs:
            self.job_peak = max(self.job_peak, self._mark)
        elif self._mark > before:
            self.own_peak = self._mark
        if is_the_jobs and covers_a_step:
            self.job_peak, self.is_known = min(self.job_peak, self._mark), True

    def share(self) -> float:
        """Cockpit's, with what it holds already."""
        # The allocator keeps what Cockpit has freed, and gives it out again.
        spare = free(self.device) + min(used(self.device) - self.job_peak, self._granted)
        spare -= self.job_peak * _FRAGMENTATION
        return max(min(spare / 2, self.refused / 2), 0)

    def lasting(self, share: float) -> float:
        """What one thing may take that stays between steps. The job's peak may be yet to come, as
        in an evaluation on larger batches, so unless memory abounds that is next to nothing."""
        return share if share >= 2 * self.job_peak else self.job_peak / 100 + 2**22

    def grants(self, need: float, share: float) -> bool:
        """Not every limit can be asked for, so twice the need is reserved once, untouched."""
        if need > min(share, self.refused / 2):
            return False
        fills_it = torch.are_deterministic_algorithms_enabled()
        if need > self._granted and not (_allocator(self.device) or fills_it):
            ahead = max(self.job_peak - used(self.device), 0)
            try:
                torch.empty(int(ahead + 2 * need), dtype=torch.uint8, device=self.device)
            except RuntimeError as error:
                if not is_failed_allocation(error):
                    raise
                self.refused = need
                return False
            self._granted = need
        return True

    def guard(self, share: float) -> None:
        """The host does not refuse an allocation, but kills. So work that outgrows its forecast
        ends here."""
        if self.device.type == "cpu":
            self.own_peak = max(self.own_peak, now := used(self.device))
            if now > self.job_peak + 1.5 * share and free(self.device) < share / 2:
                raise OutOfMemory("it outgrew the memory that the job leaves free")
