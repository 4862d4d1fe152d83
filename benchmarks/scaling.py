"""How Cockpit's own time and memory grow at ten times the size: `python -m benchmarks.scaling`."""

import argparse
from dataclasses import replace

from benchmarks.processes import Job, Worker, compare
from benchmarks.workloads import WORKLOADS

# Small enough that ten times the batch fits in memory.
_BATCH = 0.25
_TURNS = 10


def own_cost(job: Job) -> tuple[float, float]:
    """Seconds per step and megabytes, beyond those of plain training."""
    with Worker(replace(job, tool="plain", options={})) as plain:
        found = compare(plain, job, _TURNS, seconds=0.5)
    return (found.ratio - 1) * found.plain_seconds, found.extra_megabytes


def growth_with_steps(job: Job, steps: int) -> str:
    """Time counts in plain steps taken alongside, because the machine drifts over a long run."""
    costs, peaks = [], []
    with Worker(replace(job, tool="plain", options={})) as plain, Worker(job) as ours:
        for worker in (plain, ours):
            worker.train(0, 3)
        for _ in range(10 * _TURNS):
            without, tracked = (w.train(0, max(steps // _TURNS, 1)) for w in (plain, ours))
            costs.append(tracked.seconds / without.seconds - 1)
            peaks.append(tracked.peak)
    growth = sum(costs) / sum(costs[:_TURNS])
    return f"time x{growth:.1f}, {peaks[-1] - peaks[_TURNS - 1]:+.0f} MB"


def parameter_count(workload: str, width: float) -> int:
    return sum(p.numel() for p in WORKLOADS[workload](1, width).model.parameters())


def width_for_ten_times(workload: str) -> float:
    wanted = 10 * parameter_count(workload, 1)
    return next(w / 10 for w in range(30, 100) if parameter_count(workload, w / 10) >= wanted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--quantities", default="economy")
    parser.add_argument("--steps", type=int, default=100, help="of the shorter run")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    tracking = {"quantities": options.quantities, "track_interval": 1}
    for workload in options.workloads:
        job = Job(workload, "ours", tracking, options.device, _BATCH)
        seconds, megabytes = own_cost(job)
        print(f"{workload:5} base        {seconds * 1e3:.0f} ms, {megabytes:.0f} MB")
        wide = replace(job, width=width_for_ten_times(workload))
        for name, larger in (("batch", replace(job, batch=10 * _BATCH)), ("parameters", wide)):
            more_seconds, more_megabytes = own_cost(larger)
            growth = f"time x{more_seconds / seconds:.1f}, memory x{more_megabytes / megabytes:.1f}"
            print(f"{workload:5} {name:11} {growth}", flush=True)
        print(f"{workload:5} steps       {growth_with_steps(job, options.steps)}", flush=True)


if __name__ == "__main__":
    main()
