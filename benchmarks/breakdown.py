"""Where a tracked step spends its CPU time: `python -m benchmarks.breakdown mlp economy`.

Plain and tracked steps take turns in one process, on one thread. The stack is sampled, since a
tracing profiler would make Python's part look several times larger than it is.
"""

import argparse
import signal
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from time import thread_time
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch

from benchmarks.overhead import ROWS
from benchmarks.worker import TOOLS
from benchmarks.workloads import SMALL_WORKLOADS, WORKLOADS

Stack = tuple[str, ...]
_WARM_UP_STEPS = 12  # the self-check, and diagnosis's look at the first steps


def _cockpits_part(frame: FrameType | None) -> Stack:
    frames = [(f.f_globals.get("__name__", ""), f.f_code.co_name) for f, _ in walk_stack(frame)]
    own = []
    for module, name in frames:
        if module.startswith("cockpit.") and not name.startswith("<"):
            own.append(f"{module.removeprefix('cockpit.')}.{name}")
        elif name == "_engine_run_backward" and ("torch.autograd", "grad") not in frames:
            break  # Cockpit's wrapper is above the user's backward pass, which is not its work
    return tuple(reversed(own))


@contextmanager
def sampled(seconds: Counter[Stack]) -> Iterator[None]:
    """Adds the CPU time inside to Cockpit's part of the stack that spent it."""
    last = thread_time()

    def sample(_signal: int, frame: FrameType | None) -> None:
        nonlocal last
        # A signal waits until an operation returns, so it stands for all the time since the last.
        # In a backward pass it waits for the next hook, which has not yet spent anything.
        spent, last = thread_time() - last, thread_time()
        if frame is not None and frame.f_lineno == frame.f_code.co_firstlineno:
            frame = frame.f_back
        seconds[_cockpits_part(frame)] += spent

    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, 1e-3, 1e-3)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def print_tree(seconds: dict[Stack, float], least: float, depth: int = 0) -> None:
    """A function that only passes its time on to one other is left out."""
    below: dict[str, dict[Stack, float]] = {}
    for stack, spent in seconds.items():
        if stack:
            below.setdefault(stack[0], {})[stack[1:]] = spent
    whole = sum(seconds.values())
    for name, inner in sorted(below.items(), key=lambda item: -sum(item[1].values())):
        if (total := sum(inner.values())) >= least:
            is_shown = depth == 0 or whole - total >= least or set(inner) == {()}
            if is_shown:
                print(f"{total * 1e3:8.2f} ms {'  ' * depth}{name}")
            print_tree(inner, least, depth + is_shown)


def stepper(name: str, tool: str, folder: Path, **options: Any) -> Callable[[int], float]:
    torch.manual_seed(0)
    workload = (WORKLOADS | SMALL_WORKLOADS)[name](1, 1)
    optimizer = torch.optim.Adam(workload.model.parameters(), 3e-4)
    take_step = TOOLS[tool](workload, optimizer, folder, **options)

    def timed(step: int) -> float:
        torch.manual_seed(step)  # both copies do the same arithmetic
        x, y = workload.draw_batch()
        start = thread_time()
        take_step(step, x, y)
        return thread_time() - start

    return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS | SMALL_WORKLOADS)
    parser.add_argument("row", choices=[name for name, row in ROWS.items() if row.tool == "ours"])
    parser.add_argument("--steps", type=int, default=40, help="for the ratio, and for the profile")
    parser.add_argument("--least", type=float, default=0.02, help="share that earns a line")
    options = parser.parse_args()
    torch.set_num_threads(1)

    seconds, pairs, steps = Counter[Stack](), [], options.steps
    with tempfile.TemporaryDirectory() as folder:
        plain = stepper(options.workload, "plain", Path(folder))
        ours = stepper(options.workload, "ours", Path(folder), **ROWS[options.row].options)
        for step in range(_WARM_UP_STEPS + 2 * steps):
            before = plain(step)
            with sampled(seconds) if step >= _WARM_UP_STEPS + steps else nullcontext():
                pairs.append((before, ours(step)))
    pairs = pairs[_WARM_UP_STEPS : _WARM_UP_STEPS + steps]
    ratio = statistics.median(b / a for a, b in pairs)
    base, tracked = (statistics.median(times) * 1e3 for times in zip(*pairs, strict=True))
    print(f"{ratio:.2f} plain steps: {tracked:.1f} ms against {base:.1f} ms")
    own = {stack: spent / steps for stack, spent in seconds.items() if stack}
    print(f"{sum(own.values()) * 1e3:8.2f} ms in Cockpit, while sampled")
    print_tree(own, options.least * sum(own.values()))


if __name__ == "__main__":
    main()
