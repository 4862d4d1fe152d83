"""Time per step and peak memory, over plain training: `python -m benchmarks.overhead`.

For a target that is missed, `python -m benchmarks.breakdown WORKLOAD ROW` shows what is left.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import peers
from benchmarks.processes import Crash, Job, Worker, compare
from benchmarks.workloads import WORKLOADS


class Row(NamedTuple):
    tool: str
    options: dict[str, Any]
    # For mlp, 3c3d and gpt2.
    targets: tuple[float | None, ...] = (None, None, None)
    # An earlier row, whose ratio is the target.
    rival: str = ""


def _every_step(quantities: str, **options: Any) -> dict[str, Any]:
    return {"quantities": quantities, "track_interval": 1, **options}


ROWS = {
    "untracked": Row("ours", {"track_interval": 10**9}, (1.08, 1.02, 1.03)),
    "economy": Row("ours", _every_step("economy"), (2.5, 1.7, 1.8)),
    "per-sample": Row("ours", _every_step("per-sample")),
    "business": Row("ours", _every_step("business"), (11, 16, 12)),
    "business-mc": Row("ours", _every_step("business", curvature="diag_ggn_mc"), (8, 5.5, None)),
    "full": Row("ours", _every_step("full"), (35, 32, 35)),
    "opacus": Row("opacus", {"ghost": False}),
    "opacus-ghost": Row("opacus", {"ghost": True}),
    "norms": Row("ours", _every_step("norms"), rival="opacus-ghost"),
    **{f"peer-{n}": Row("peer", {"quantities": n}) for n in ("economy", "business", "full")},
}


def verdict(ratio: float, target: float | None) -> str:
    return "" if target is None else f"{'meets' if ratio <= target else 'MISSES'} {target:.3g}"


def measure(
    job: Job, name: str, plain: Worker, options: argparse.Namespace, ratios: dict[str, float]
) -> str:
    """`ratios` has those of the workload's rows so far, and gets this one's."""
    row = ROWS[name]
    folder = None if row.tool == "ours" else peers.installed(options.peers)
    # A step of the peer takes seconds, and a small difference takes many short turns to see.
    turns = {"peer": 1}.get(row.tool, options.turns * (6 if name == "untracked" else 1))
    seconds = options.seconds / (2 if name == "untracked" else 1)
    try:
        found = compare(
            plain, replace(job, tool=row.tool, options=row.options), turns, seconds, folder
        )
    except Crash as crash:
        return f"fails: {crash}"
    ratios[name] = found.ratio
    target = row.targets[list(WORKLOADS).index(job.workload)]
    if row.rival in ratios:
        target = ratios[row.rival]
    spread = "({:.2f} to {:.2f})".format(*found.quartiles)
    return (
        f"{found.ratio:8.2f} {spread:20} {found.extra_megabytes:8.0f} "
        f"{found.plain_seconds * 1e3:9.1f}  {verdict(found.ratio, target)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.5, help="the least length of a turn")
    parser.add_argument("--peers", type=Path, default=Path("build/peers"), help="their folder")
    options = parser.parse_args()

    print(f"{'':20} {'ratio':>8} {'quartiles':20} {'extra MB':>8} {'plain ms':>9}  target")
    for workload in options.workloads:
        # The peer's alpha is much slower with Adam, so it gets its better case.
        for sgd in (False, True):
            chosen = {*options.rows, *(ROWS[name].rival for name in options.rows)}
            names = [n for n, row in ROWS.items() if n in chosen and (row.tool == "peer") == sgd]
            if workload == "gpt2" and "business-mc" in names:
                names.remove("business-mc")  # BackPACK knows no attention
            job = Job(workload, device=options.device, sgd=sgd)
            if names:
                ratios: dict[str, float] = {}
                with Worker(job) as plain:
                    for name in names:
                        line = measure(job, name, plain, options, ratios)
                        print(f"{workload:5} {name:14} {line}", flush=True)


if __name__ == "__main__":
    main()
