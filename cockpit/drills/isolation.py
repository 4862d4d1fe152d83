"""Let several runs train in one process, a slice at a time.

Dropout draws from the global generator, so only one run may be at work at any moment.
"""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from cockpit.errors import CockpitWarning

_AT_WORK, _NEXT = threading.Lock(), threading.Lock()


class Isolation:
    """One run's claim on the process, with the random state that it left off at."""

    def __init__(self, seed: int) -> None:
        self._random_state = torch.Generator().manual_seed(seed).get_state()

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            # Whoever waits holds _NEXT, so the run that has just had a turn cannot push in again.
            with _NEXT:
                stack.enter_context(_AT_WORK)
            # Whatever the caller has set, a seed means one run. More threads would only slow it.
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_num_threads(1)
            torch.set_default_dtype(torch.float32)
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.set_rng_state(self._random_state)
            stack.enter_context(torch.autocast("cpu", enabled=False))
            with torch.inference_mode(False), torch.enable_grad(), _silence():
                yield
            self._random_state = torch.get_rng_state()


@contextmanager
def _silence() -> Iterator[None]:
    """Cockpit's announcements and these warnings would give the answer away."""
    announcer, thread = logging.getLogger("cockpit.diagnosis"), threading.get_ident()

    def is_from_elsewhere(_: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore", CockpitWarning)
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        announcer.addFilter(is_from_elsewhere)
        stack.callback(announcer.removeFilter, is_from_elsewhere)
        yield
