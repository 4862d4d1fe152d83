"""Forks the ranks for every sharded case, and saves what each saw."""

import sys

import torch
import torch._dynamo  # once, and not on each rank

import cockpit.engines.backpack.diagonal  # noqa: F401
from benchmarks.forks import on_ranks
from tests.distributed.sharded_cases import EXACT, OTHERS


def run(size, cases):
    by_rank = on_ranks(size, lambda: {name: case.on_a_rank() for name, case in cases.items()})
    return {(size, name): [seen[name] for seen in by_rank] for name in cases}


if __name__ == "__main__":
    torch.save(run(2, EXACT[2] | OTHERS) | run(4, EXACT[4]), sys.argv[1])
