import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import pytest

from cockpit.runners.sweep_process import PackedCall, pack


@pytest.fixture
def output(tmp_path):
    return tmp_path / "run" / "output.txt"


def failure_of(call, output, threads=None):
    number, failure = PackedCall(7, pack(call), output, threads).run()
    assert number == 7
    return failure


def test_a_silent_call_leaves_no_file(output):
    assert failure_of(lambda: None, output) is None
    assert not output.exists()


def test_an_exception_is_named_and_its_traceback_kept(output):
    assert failure_of(lambda: 1 / 0, output) == "ZeroDivisionError: division by zero"
    assert "Traceback" in output.read_text()


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (partial(os._exit, 0), "ended early, with exit status 0"),
        (partial(sys.exit, 3), "ended early, with exit status 3"),
        (partial(signal.raise_signal, signal.SIGKILL), "died of SIGKILL, perhaps out of memory"),
    ],
)
def test_a_crash_is_named(output, call, reason):
    assert failure_of(call, output) == f"its process {reason}"


def test_the_users_limit_on_threads_goes_first(output, monkeypatch):
    def call():
        print(os.environ["OMP_NUM_THREADS"], "torch" in sys.modules)

    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    failure_of(call, output, threads=3)
    assert output.read_text() == "5 False\n"
    monkeypatch.delenv("OMP_NUM_THREADS")
    failure_of(call, output, threads=3)
    assert output.read_text() == "3 False\n"


def test_a_folder_that_cannot_be_made_is_a_failure(output):
    output.parent.touch()
    assert "FileExistsError" in failure_of(lambda: None, output)


def test_what_cannot_be_sent_raises_at_once():
    with pytest.raises(TypeError, match="cannot be sent to another process"):
        pack(partial(print, threading.Lock()))


def test_a_run_stops_when_its_sweep_is_killed(output):
    script = """
import pathlib, sys, time
from cockpit.runners.sweep_process import PackedCall, pack

def train():
    print("training")
    for _ in range(6000):
        time.sleep(0.02)

PackedCall(0, pack(train), pathlib.Path(sys.argv[1])).run()
"""

    def eventually_prints(text):
        for _ in range(1200):
            if output.exists() and text in output.read_text():
                return True
            time.sleep(0.05)
        return False

    environment = {**os.environ, "TMPDIR": str(output.parents[1])}
    with subprocess.Popen([sys.executable, "-c", script, output], env=environment) as sweep:
        started = eventually_prints("training")
        sweep.kill()
    assert started and eventually_prints("KeyboardInterrupt")
