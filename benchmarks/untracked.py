"""Where an untracked step spends its time: `python -m benchmarks.untracked`.

Two processes differ by a few percent on their own, which hides a cost this small. So here two
copies of a model take steps in turn in one process, and each part of the step is timed.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from benchmarks.workloads import WORKLOADS, Workload
from cockpit import Cockpit

_PARTS = ("forward", "entering", "backward", "leaving", "optimizer")
# Step 0 is tracked, and diagnosis looks at the next few.
_FIRST_STEPS = 10


def timed_step(workload: Workload, optimizer: Any, block: Any) -> list[float]:
    x, y = workload.draw_batch()
    optimizer.zero_grad()
    times = [perf_counter()]
    loss = workload.loss(x, y)
    times.append(perf_counter())
    with block():
        times.append(perf_counter())
        loss.backward()
        times.append(perf_counter())
    times.append(perf_counter())
    optimizer.step()
    return [end - start for start, end in pairwise([*times, perf_counter()])]


def stepper(name: str, logpath: Path | None) -> Callable[[int], list[float]]:
    torch.manual_seed(0)
    workload = WORKLOADS[name](1, 1)
    optimizer = torch.optim.Adam(workload.model.parameters(), 3e-4)
    block: Any = nullcontext
    if logpath is not None:
        block = Cockpit([workload.model, workload.lossfunc], logpath, 10**9, optimizer=optimizer)

    def take_step(step: int) -> list[float]:
        torch.manual_seed(step)  # both copies do the same arithmetic
        return timed_step(workload, optimizer, lambda: block(step))

    return take_step


def report(name: str, seconds: float, folder: Path) -> str:
    steppers, start = [stepper(name, None), stepper(name, folder / name)], perf_counter()
    plain, ours = runs = [], []
    while perf_counter() - start < seconds or len(plain) < 2 * _FIRST_STEPS:
        step = len(plain)
        for which in (step % 2, 1 - step % 2):
            runs[which].append(steppers[which](step))
    pairs = list(zip(plain, ours, strict=True))[_FIRST_STEPS:]
    median = statistics.median(sum(b) / sum(a) for a, b in pairs)
    mean = sum(sum(b) for _, b in pairs) / sum(sum(a) for a, _ in pairs)
    extra = (statistics.median(b[i] - a[i] for a, b in pairs) for i in range(len(_PARTS)))
    parts = ", ".join(f"{part} {t * 1e6:+.0f}" for part, t in zip(_PARTS, extra, strict=True))
    return f"{name:5} median {median:.3f}, mean {mean:.3f} of {len(pairs)} steps; in µs: {parts}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.workloads:
            print(report(name, options.seconds, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
