"""The writer across processes: kill -9, exit, fork, and a reader that follows."""

import contextlib
import os
import subprocess
import sys
import textwrap

import pytest

from cockpit.log import LogError, LogWriter, read_log
from tests.log.samples import HEADER, loss, strict_json

# A kill or a read may fall inside a write.
pytestmark = pytest.mark.filterwarnings("ignore:.*is cut off")
posix_only = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and resource limits")

PRELUDE = """
import itertools, os, sys, time
from cockpit.log import LogWriter, header
writer = LogWriter(sys.argv[1], header([]))
def append(step):
    writer.append({"step": step, "values": {"hist_1d": [step] * 100}})
"""
ENDLESS = """
for step in itertools.count():
    append(step)
    print(step, flush=True)
    time.sleep(0.0001)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.json"


@contextlib.contextmanager
def writing_process(path, script):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def test_kill_9_loses_no_appended_record_and_frees_the_path(path):
    with writing_process(path, ENDLESS) as process:
        while int(process.stdout.readline()) < 100:
            pass
        with pytest.raises(LogError, match="another Cockpit"):
            LogWriter(path, HEADER)
        process.kill()
        process.wait()
        last_appended = max([100, *map(int, process.stdout.read().split())])

    steps = list(read_log(path).steps)
    assert steps == list(range(len(steps)))
    assert steps[-1] >= last_appended
    with contextlib.closing(LogWriter(path, HEADER, resume=True)) as writer:
        writer.append(loss(len(steps)))
    assert [record["step"] for record in strict_json(path)[1:]] == [*steps, len(steps)]
    assert list(path.parent.iterdir()) == [path]


def test_a_reader_can_follow_a_live_log(path):
    with writing_process(path, ENDLESS) as process:
        for _ in range(20):
            appended = int(process.stdout.readline())
            steps = list(read_log(path).steps)
            assert steps == list(range(len(steps)))
            assert steps[-1] >= appended


@posix_only
def test_a_backlog_is_written_at_exit(path):
    script = """
    import resource, warnings
    warnings.simplefilter("ignore")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    append(0)
    assert os.path.getsize(sys.argv[1]) < 100
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    """
    with writing_process(path, script) as process:
        assert process.wait() == 0
    assert [record["step"] for record in strict_json(path)[1:]] == [0]


@posix_only
def test_a_backlog_that_never_fits_is_told_of_at_exit(path, capfd):
    script = """
    import tempfile
    from cockpit.log import array_file
    tempfile.tempdir = os.path.dirname(sys.argv[1])
    array_file._write_at = lambda *_: open(os.devnull).write("fails")
    append(0)
    """
    with writing_process(path, script) as process:
        assert process.wait() == 0
    (saved,) = path.parent.glob("run-*.json")
    assert list(read_log(saved).steps) == [0]
    assert f"the whole log is in {saved}" in capfd.readouterr().err


@posix_only
def test_a_forked_worker_neither_writes_nor_unlocks(path):
    script = """
    if os.fork() == 0:
        append(666)
        writer.close()
        sys.exit()
    _, status = os.wait()
    append(0)
    print(status, flush=True)
    sys.stdin.read()
    """
    with writing_process(path, script) as process:
        assert int(process.stdout.readline()) == 0
        with pytest.raises(LogError, match="another Cockpit"):
            LogWriter(path, HEADER)
    assert list(read_log(path).steps) == [0]


@posix_only
def test_an_orphaned_worker_does_not_hold_the_lock(path):
    script = """
    append(0)
    if os.fork() == 0:
        print("forked", flush=True)
    sys.stdin.read()
    """
    with writing_process(path, script) as process:
        process.stdout.readline()
        process.kill()
        process.wait()
        with contextlib.closing(LogWriter(path, HEADER, resume=True)) as writer:
            assert list(writer.earlier.steps) == [0]
