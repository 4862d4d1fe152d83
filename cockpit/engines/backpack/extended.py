"""Use BackPACK without leaving anything in its process-wide state."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from cockpit.threads import EXCLUSIVE


def extended(twin: nn.Module) -> nn.Module:
    # Imported late: BackPACK loads torchvision, which takes a second.
    from backpack import extend
    from backpack.context import CTX

    known = len(CTX.hook_handles)
    extend(twin)
    del CTX.hook_handles[known:]
    return twin


@contextmanager
def quietly() -> Iterator[None]:
    """Its warnings are about twins that the user never sees; the checks here cover their causes."""
    with EXCLUSIVE, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
