import os
import subprocess
import sys
from pathlib import Path


def torchrun(*arguments):
    """Two processes that meet on loopback, on a free port."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*command, *loopback, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
        check=True,
        timeout=500,
    )
