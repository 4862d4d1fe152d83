import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="session")
def forked(tmp_path_factory):
    """What the ranks saw in one of the jobs of `forked_jobs.py`, by scenario and rank."""
    if sys.platform != "linux":
        pytest.skip("the ranks are forked")

    @cache
    def run(job):
        path = tmp_path_factory.mktemp("forked") / "seen.pt"
        command = [sys.executable, "-m", "tests.distributed.forked_jobs", job, path]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=False)
        return torch.load(path, weights_only=False) if path.exists() else None

    return lambda job: run(job) or pytest.fail(f"the job {job!r} crashed")
