"""How Cockpit's own time and memory grow at ten times the size: `python -m benchmarks.scaling`."""

import argparse
from dataclasses import replace

from benchmarks.processes import Job, Worker, compare
from benchmarks.workloads import WORKLOADS

# Small enough that ten times the batch fits in memory.
_BATCH = 0.25


def own_cost(job: Job) -> tuple[float, float]:
    """Seconds per step and megabytes, beyond those of plain training."""
    with Worker(replace(job, tool="plain", options={})) as plain:
        found = compare(plain, job, turns=3, seconds=0.3)
    return found.seconds - found.plain_seconds, found.extra_megabytes


def parameter_count(workload: str, width: float) -> int:
    return sum(p.numel() for p in WORKLOADS[workload](1, width).model.parameters())


def width_for_ten_times(workload: str) -> float:
    wanted = 10 * parameter_count(workload, 1)
    return next(w / 10 for w in range(30, 100) if parameter_count(workload, w / 10) >= wanted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--quantities", default="economy")
    parser.add_argument("--steps", type=int, default=20, help="of the shorter run")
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
        with Worker(job) as worker:
            worker.train(0, 3)
            short, rest = (worker.train(0, count * options.steps) for count in (1, 9))
        time_growth = 1 + rest.seconds / short.seconds
        print(f"{workload:5} steps       time x{time_growth:.1f}, {rest.peak - short.peak:+.0f} MB")


if __name__ == "__main__":
    main()
