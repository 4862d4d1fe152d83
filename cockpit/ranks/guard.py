"""Keep a replay from talking to other ranks, which would wait for an answer that never comes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist

from cockpit.errors import Skip

# How the methods of a process group that communicate begin.
_COLLECTIVES = (
    *("all", "_all", "barrier", "broadcast", "gather"),
    *("recv", "reduce", "_reduce", "scatter", "send"),
)
_REASON = (
    "the forward pass talks to other ranks, as SyncBatchNorm does, so it cannot be replayed; "
    "track quantities that need no samples, such as Loss, GradNorm and UpdateRatio"
)


def _refusing(collective: Callable[..., Any], thread: int) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            raise Skip(_REASON)
        return collective(*args, **kwargs)

    return refuse


@contextmanager
def collectives_refused() -> Iterator[None]:
    """On this thread and the user's groups. Cockpit's own link is no `ProcessGroup`."""
    with ExitStack() as stack:
        if dist.is_available() and dist.is_initialized():
            group, thread = dist.ProcessGroup, threading.get_ident()
            for name, method in list(vars(group).items()):
                if name.startswith(_COLLECTIVES):
                    stack.callback(setattr, group, name, method)
                    setattr(group, name, _refusing(getattr(group, name), thread))
        yield
