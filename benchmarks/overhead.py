"""Time per step and peak memory, over plain training: `python -m benchmarks.overhead`."""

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


def _every_step(quantities: str, **options: Any) -> dict[str, Any]:
    return {"quantities": quantities, "track_interval": 1, **options}


ROWS = {
    "untracked": Row("ours", {"track_interval": 10**9}, (1.08, 1.02, 1.03)),
    "economy": Row("ours", _every_step("economy"), (2.5, 1.7, 1.8)),
    "per-sample": Row("ours", _every_step("per-sample")),
    "business": Row("ours", _every_step("business"), (11, 16, 12)),
    "business-mc": Row("ours", _every_step("business", curvature="diag_ggn_mc"), (8, 5.5, None)),
    "full": Row("ours", _every_step("full"), (35, 32, 35)),
    "norms": Row("ours", _every_step("norms")),
    "opacus": Row("opacus", {"ghost": False}),
    "opacus-ghost": Row("opacus", {"ghost": True}),
    **{f"peer-{n}": Row("peer", {"quantities": n}) for n in ("economy", "business", "full")},
}


def measure(job: Job, name: str, plain: Worker, options: argparse.Namespace) -> str:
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
    target = row.targets[list(WORKLOADS).index(job.workload)]
    verdict = "" if target is None else f"{'meets' if found.ratio <= target else 'MISSES'} {target}"
    spread = "({:.2f} to {:.2f})".format(*found.quartiles)
    return (
        f"{found.ratio:8.2f} {spread:20} {found.extra_megabytes:8.0f} "
        f"{found.plain_seconds * 1e3:9.1f}  {verdict}"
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
            names = [name for name in options.rows if (ROWS[name].tool == "peer") == sgd]
            if workload == "gpt2" and "business-mc" in names:
                names.remove("business-mc")  # BackPACK knows no attention
            job = Job(workload, device=options.device, sgd=sgd)
            if names:
                with Worker(job) as plain:
                    for name in names:
                        print(
                            f"{workload:5} {name:14} {measure(job, name, plain, options)}",
                            flush=True,
                        )


if __name__ == "__main__":
    main()
