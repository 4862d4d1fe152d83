"""Forks the ranks of a job, runs all its scenarios on them, and saves what each saw."""

import sys

import torch
import torch._dynamo  # once, and not on each rank

import cockpit.engines.backpack.diagonal  # noqa: F401
from benchmarks.forks import on_ranks
from tests.distributed import faults
from tests.distributed.sharded_cases import EXACT, OTHERS


def run(size, scenarios):
    by_rank = on_ranks(size, lambda: {name: work() for name, work in scenarios.items()})
    return {name: [seen[name] for seen in by_rank] for name in scenarios}


def sharded(size, cases):
    return run(size, {(size, name): case.on_a_rank for name, case in cases.items()})


JOBS = {
    "sharded": lambda: sharded(2, EXACT[2] | OTHERS) | sharded(4, EXACT[4]),
    "faults": lambda: run(2, faults.SCENARIOS),
}

if __name__ == "__main__":
    torch.save(JOBS[sys.argv[1]](), sys.argv[2])
