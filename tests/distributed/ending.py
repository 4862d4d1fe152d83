"""Run by torchrun. Each rank writes down what Cockpit's links leave behind."""

import atexit
import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

TASKS = Path("/proc/self/task")
others, seen = set(), {}


def link_threads():
    names = []
    for task in set(TASKS.iterdir()) - others:
        with suppress(OSError):  # It has just ended.
            names.append((task / "comm").read_text())
    return sum("gloo" in name for name in names)


def left_over():
    """The kernel lists a thread for a moment after it was joined."""
    deadline = time.monotonic() + 10
    while link_threads() and time.monotonic() < deadline:
        time.sleep(0.01)
    return link_threads()


# Before PyTorch is imported, so that it is the last handler to run.
@atexit.register
def report():
    seen["at exit"] = left_over()
    Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(seen))


def status_of_a_forked_child():
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    atexit.unregister(report)
    signal.alarm(60)
    sys.exit(7)


def trained():
    from cockpit import Cockpit
    from tests.distributed import training as t

    model = t.seeded(t.cnn)
    optimizer = t.adam(model)
    cockpit = Cockpit(model, None, 1, quantities="economy", optimizer=optimizer)
    t.train(model, optimizer, cockpit, lambda step: [t.joined_batch(step, t.EQUAL)], steps=[0])
    return cockpit


if __name__ == "__main__":
    import torch.distributed as dist

    dist.init_process_group("gloo")
    others.update(TASKS.iterdir())
    closed = trained()
    closed.close()
    seen["closed"] = left_over()
    seen["state"] = sorted(closed.state_dict())
    never_closed = trained()
    seen["open"], seen["child"] = link_threads(), status_of_a_forked_child()
    dist.destroy_process_group()
