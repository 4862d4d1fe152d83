"""Keep a sink's draws, such as of a run's name or the pause before a retry, out of training."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def generators_kept() -> Iterator[None]:
    """Put back the global generators of Python, and of NumPy and PyTorch where they are loaded."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                stack.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state())
        yield
