"""Run a data-parallel program in its processes, over gloo on the loopback interface."""

import os
import pickle
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch
from torch import distributed, multiprocessing

from benchmarks.corpus import PROGRAMS
from benchmarks.corpus.program import Program

T = TypeVar("T")


def on_every_rank(work: Callable[..., T], program: Program, *arguments: Any) -> T:
    """What `work(program, rank, *arguments)` returns on rank 0."""
    if program.replicas == 1:
        return work(program, 0, *arguments)
    with TemporaryDirectory() as folder:
        multiprocessing.spawn(
            _rank, (Path(folder), work, program.name, arguments), program.replicas
        )
        return pickle.loads((Path(folder) / "result").read_bytes())


def _rank(
    rank: int, folder: Path, work: Callable[..., Any], name: str, arguments: tuple[Any, ...]
) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    program = PROGRAMS[name]
    distributed.init_process_group(
        "gloo", (folder / "store").as_uri(), timedelta(minutes=2), program.replicas, rank
    )
    result = work(program, rank, *arguments)
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
    distributed.barrier()
    distributed.destroy_process_group()
