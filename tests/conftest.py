import gc
import os
import signal
from collections import Counter

import pytest

# Tests run in parallel, one process per core, and download nothing.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"

# A background job ignores Ctrl-C, and so would the programs that the tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Ahead of `-m`, which then sees the marks."""
    counts = Counter()
    for item in items:
        if (mark := item.get_closest_marker("sampled")) is not None:
            if counts[item.function] % mark.args[0]:
                item.add_marker(pytest.mark.slow)
            counts[item.function] += 1


def pytest_collection_finish():
    """The collector would otherwise go through all that the tests import, again and again."""
    gc.freeze()


@pytest.fixture
def sandboxes(monkeypatch):
    """Gets an item each time the user's code is run again, which that code cannot count."""
    from cockpit.capture.sandbox import Sandbox

    entered, enter = [], Sandbox.__enter__
    monkeypatch.setattr(Sandbox, "__enter__", lambda self: entered.append(None) or enter(self))
    return entered
