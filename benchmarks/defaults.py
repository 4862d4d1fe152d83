"""What default settings cost and give on unlike jobs: `python -m benchmarks.defaults time|memory`.

Each run is a process of its own. For the time, a plain and a tracked copy of the job take steps in
turn. For the memory, the job runs alone, and then under a limit that leaves it 5% and 50 MB.
"""

import argparse
import resource
import statistics
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from benchmarks.unlike import JOBS

PER_SAMPLE = ("norm_test", "inner_product_test", "orthogonality_test", "noise_scale", "alpha")
PER_SAMPLE += ("hist_1d", "hist_2d", "mean_gsnr")
CURVATURE = (("max_ev",), ("trace",), ("tic_diag", "tic_trace"))


class Training:
    """Its clock runs during its own steps only."""

    def __init__(self, name: str, logpath: Path | None = None, **options: Any) -> None:
        torch.manual_seed(0)
        self.workload, self.times, self.cockpit = JOBS[name].build(), list[float](), None
        self.optimizer = JOBS[name].optimizer(self.workload.model.parameters())
        self._past, self._started = 0.0, perf_counter()
        if logpath is not None:
            from cockpit import Cockpit, meter

            meter.now = lambda: self._past + perf_counter() - self._started
            target = [self.workload.model, self.workload.lossfunc]
            self.cockpit = Cockpit(target, logpath, optimizer=self.optimizer, **options)
        self._past = perf_counter() - self._started

    def step(self, number: int) -> None:
        torch.default_generator.manual_seed(number)
        self._started = perf_counter()
        self.optimizer.zero_grad()
        loss = self.workload.loss(*self.workload.draw_batch())
        with self.cockpit(number) if self.cockpit else nullcontext():
            loss.backward()
        self.optimizer.step()
        self.times.append(perf_counter() - self._started)
        self._past += self.times[-1]

    def close(self) -> float:
        """The seconds in all, from the import on."""
        self._started = perf_counter()
        if self.cockpit:
            self.cockpit.close()
        return self._past + perf_counter() - self._started


def _coverage(log: Any, instruments: Any, steps: int) -> str:
    """The fewest values of any of the instruments, and how early the last value of any is."""
    found = [sorted(s for key in keys for s in log.series(key).steps) for keys in instruments]
    last = min(some[-1] if some else 0 for some in found)
    return f"{min(map(len, found)):3} (to {last / steps:4.0%})"


def timed(name: str, folder: Path, steps: int | None, budget: float | None, explain: bool) -> str:
    plain, ours = Training(name), Training(name, folder / name, budget=budget)
    for step in range(steps := steps or JOBS[name].steps):
        for training in (plain, ours)[:: (-1) ** step]:
            training.step(step)
    seconds = plain.close()
    added, usual = ours.close() - seconds, statistics.median(plain.times)
    allowed = seconds / 10 + 10 if budget is None else budget * seconds
    stall, longest = max(ours.times) - usual, max(5, 30 * usual)
    assert ours.cockpit is not None
    log = ours.cockpit.history
    if explain:
        ours.cockpit.explain()
    errors = [
        log.notes.get(step, {}).get("trace", {}).get("stderr", 0) / abs(sum(trace))
        for step, trace in zip(*log.series("trace"), strict=True)
    ]
    return (
        f"{steps:4} steps of {usual * 1e3:6.1f} ms; added {added:5.1f} of {allowed:5.1f} s; "
        f"pause {stall:4.1f} of {longest:4.1f} s; "
        f"per-sample {_coverage(log, zip(PER_SAMPLE, strict=True), steps)}; "
        f"curvature {_coverage(log, CURVATURE, steps)}; "
        f"trace's error up to {max(errors, default=0):4.0%}"
        + ("" if added <= allowed and stall <= longest else "  MISSES")
    )


def _status() -> dict[str, int]:
    rows = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return {row[0].rstrip(":"): 1024 * int(row[1]) for row in rows if row[0].startswith("Vm")}


def peaks(name: str, steps: int, folder: Path | None, cap: int | None, **options: Any) -> Any:
    """The most that was allocated and resident, and the keys that were measured."""
    warnings.simplefilter("ignore")
    if cap is not None:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    training = Training(name, folder and folder / name, **options)
    for step in range(steps):
        training.step(step)
    training.close()
    log, status = training.cockpit and training.cockpit.history, _status()
    assert log is None or len(log.vitals["loss"].steps) == steps
    keys = {key for values in log.steps.values() for key in values} if log else set()
    return status["VmPeak"] - status["VmSize"] + status["VmData"], status["VmHWM"], keys


def alone(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def capped(name: str, folder: Path, steps: int) -> str:
    allocated, resident, _ = alone(peaks, name, steps, None, None)
    line = f"plain {resident / 1e6:5.0f} MB"
    for label, options in {"default": {}, "interval 2": {"track_interval": 2}}.items():
        cap = round(1.05 * allocated + 50e6)
        try:
            _, peak, keys = alone(peaks, name, steps, folder, cap, **options)
        except Exception as error:
            line += f"; {label} FAILS with {error!r}"
        else:
            verdict = "" if peak <= 1.05 * resident + 50e6 else " MISSES"
            line += f"; {label} {(peak - resident) / 1e6:+4.0f} MB, {len(keys):2} keys{verdict}"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("time", "memory"))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--steps", type=int)
    parser.add_argument("--budget", type=float)
    parser.add_argument("--explain", action="store_true")
    parser.add_argument("--logs", type=Path, help="a folder in which to keep the logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.logs or Path(temporary)
        for name in options.jobs:
            if options.what == "time":
                line = alone(timed, name, folder, options.steps, options.budget, options.explain)
            else:
                line = capped(name, folder, options.steps or 6)
            print(f"{name:17}{line}", flush=True)


if __name__ == "__main__":
    main()
