"""A job of several gloo ranks on the loopback interface, forked so that torch is imported once."""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


def _rank(rank: int, size: int, folder: str, timeout: float, work: Callable[[], Any]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    os.environ["LOCAL_WORLD_SIZE"] = str(size)
    torch.set_num_threads(1)
    store, limit = f"file://{folder}/store", timedelta(seconds=timeout)
    dist.init_process_group("gloo", store, limit, size, rank)
    torch.save(work(), Path(folder, f"{rank}.pt"))


def on_ranks(
    size: int, work: Callable[[], Any], timeout: float = 120, longest: float = 1500
) -> list:
    """Each rank's result. Call it from a process that has run no backward pass.

    Args:
        timeout: The process group's, in seconds.
        longest: After so many seconds, the job is ended.
    """
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + longest
    with tempfile.TemporaryDirectory() as folder:
        jobs = [(rank, size, folder, timeout, work) for rank in range(size)]
        processes = [context.Process(target=_rank, args=job) for job in jobs]
        try:
            for process in processes:
                process.start()
            while (codes := [process.exitcode for process in processes]) != [0] * size:
                if any(codes) or time.monotonic() > deadline:
                    raise RuntimeError(f"the ranks ended with {codes}; None is still running")
                time.sleep(0.05)
        finally:
            for process in filter(lambda process: process.is_alive(), processes):
                process.kill()
        return [torch.load(Path(folder, f"{r}.pt"), weights_only=False) for r in range(size)]
