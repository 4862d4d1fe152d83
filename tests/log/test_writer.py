import contextlib
import errno
import gc
import gzip
import itertools
import json
import math
import os
import queue
import threading

import numpy as np
import pytest

from cockpit.log import LogError, LogWarning, LogWriter, header, read_log
from tests.log.samples import FIXTURES, HEADER, contents, log_text, loss, strict_json


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.json"


@pytest.fixture
def spare(tmp_path_factory, monkeypatch):
    """The folder of temporary files."""
    folder = tmp_path_factory.mktemp("spare")
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    return folder


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def write(path, *records, resume=False):
    with contextlib.closing(LogWriter(path, HEADER, resume=resume)) as writer:
        for record in records:
            writer.append(record)
    return writer


def names_beside(path):
    return sorted(file.name for file in path.parent.iterdir())


@contextlib.contextmanager
def disk_with_room_for(size):
    """The kernel writes what fits and then fails, as on a full disk."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_the_file_is_a_record_a_line_after_every_append(path):
    writer = LogWriter(path, HEADER)
    for step in range(3):
        assert path.read_text() == log_text(*map(loss, range(step)))
        writer.append(loss(step))
    writer.close()
    writer.close()
    assert names_beside(path) == ["run.json"]
    with pytest.raises(LogError, match="closed"):
        writer.append(loss(3))


def test_an_append_writes_only_its_record(path, monkeypatch):
    writer = LogWriter(path, HEADER)
    sizes, real_write = [], os.write
    monkeypatch.setattr(os, "write", lambda *call: sizes.append(real_write(*call)) or sizes[-1])
    for step in range(100, 200):
        writer.append({"step": step, "values": {"alpha": 0.5}})
    assert sizes == [len(',\n{"step": 100, "values": {"alpha": 0.5}}\n]\n')] * 100


def test_odd_values_make_the_round_trip_as_strict_json(path):
    parameters = [{"name": "NaN", "shape": []}, {"name": "größe\udc80\n", "shape": [1]}]
    deepest = json.loads("[" * 32 + "]" * 32)
    values = {"trace": np.array([np.inf, -np.inf]), "alpha": math.nan, "deep": deepest}
    writer = LogWriter(path, header(parameters))
    writer.append({"step": np.int64(0), "values": values, "metrics": {"seed": 2**100}})
    writer.append({"step": 0, "notes": {"trace": {"stderr": math.inf}}})
    assert strict_json(path)[1]["values"]["trace"] == ["Infinity", "-Infinity"]
    log = read_log(path)
    assert repr(log.steps[0]) == repr({**values, "trace": [math.inf, -math.inf]})
    assert log.notes[0]["trace"]["stderr"] == math.inf
    assert log.metrics[0]["seed"] == 2**100
    assert log.meta["parameters"] == parameters


@pytest.mark.parametrize(
    "record", [{"step": 0, "metrics": {"a": object()}}, {"step": 0.5, "values": {}}, HEADER]
)
def test_a_record_that_could_not_be_read_is_not_written(path, record):
    with pytest.raises((TypeError, ValueError)):
        write(path, loss(0), record)
    assert path.read_text() == log_text(loss(0))


def test_makes_folders_and_stays_put_after_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer = LogWriter("runs/sgd/lr0.1", HEADER)
    monkeypatch.chdir("runs")
    writer.append(loss(0))
    assert writer.path == tmp_path / "runs/sgd/lr0.1.json"
    assert list(read_log(writer.path).steps) == [0]


@pytest.mark.parametrize(("name", "cause"), [("run.json/a", "folders"), ("a.json.gz", "unpacked")])
def test_an_impossible_path_is_refused_at_once(path, name, cause):
    path.touch()
    with pytest.raises(LogError, match=cause):
        LogWriter(path.parent / name, HEADER)


def test_old_logs_move_to_numbered_names(path):
    for step in range(3):
        assert write(path, loss(step)).earlier is None
    for step, name in enumerate(["run.old1.json", "run.old2.json", "run.json"]):
        assert list(read_log(path.parent / name).steps) == [step]


def test_resume_without_a_log_starts_one(path):
    assert write(path, loss(0), resume=True).earlier is None
    assert path.read_text() == log_text(loss(0))


def test_resume_continues_a_log_that_is_torn_at_any_byte(path):
    text = log_text(loss(0), loss(1))
    for cut in range(len(log_text(loss(0))) - 3, len(text) - 3):
        path.write_bytes(text[:cut].encode())
        with pytest.warns(LogWarning, match="cut off"):
            writer = LogWriter(path, HEADER, resume=True)
        assert path.read_text() == log_text(loss(0))
        writer.append(loss(2))
        writer.close()
        assert list(writer.earlier.steps) == [0]
        assert path.read_text() == log_text(loss(0), loss(2))
    assert names_beside(path) == ["run.json"]


def test_resume_starts_afresh_after_a_torn_header(path):
    path.write_text('[\n{"form')
    assert write(path, loss(0), resume=True).earlier is None
    assert path.read_text() == log_text(loss(0))


RECORDS = [HEADER, loss(0), {"step": 0, "novelty": "é"}]


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(RECORDS, indent=2).encode(),
        log_text(*RECORDS[1:]).encode("utf-16"),
        log_text(*RECORDS[1:]).replace("\n", "\r\n").encode(),
        log_text(*RECORDS[1:]).replace("\\u00e9", "é").encode(),
    ],
    ids=["re-indented", "utf-16", "crlf", "not ascii"],
)
def test_resume_rewrites_an_edited_log_and_keeps_the_original(path, data):
    path.write_bytes(data)
    write(path, loss(1), resume=True)
    assert path.read_text() == log_text(*RECORDS[1:], loss(1))
    assert path.with_name("run.old1.json").read_bytes() == data


@pytest.mark.parametrize("name", ["layout_2020.json", "layout_1_0.json", "version_1.json"])
@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_resume_loses_nothing_of_any_layout(path, name, suffix, pack):
    path.with_name(path.name + suffix).write_bytes(pack((FIXTURES / name).read_bytes()))
    expected = read_log(FIXTURES / name)
    assert contents(write(path, loss(99), resume=True).earlier) == contents(expected)
    expected.add(loss(99))
    assert contents(read_log(path)) == contents(expected)
    assert strict_json(path)[-1] == loss(99)


def test_resume_leaves_a_damaged_log_alone(path):
    damaged = log_text(loss(0), loss(1)).replace("1.0", "?")
    path.write_text(damaged)
    with pytest.raises(LogError, match="line 3"):
        LogWriter(path, HEADER, resume=True)
    assert path.read_text() == damaged
    assert write(path).earlier is None


@pytest.mark.parametrize("resume", [False, True])
def test_a_second_writer_is_refused_until_the_first_closes(path, resume):
    first = LogWriter(path, HEADER)
    with pytest.raises(LogError, match=r"close\(\) frees"):
        LogWriter(path, HEADER, resume=resume)
    first.append(loss(0))
    first.close()
    assert list(write(path, resume=True).earlier.steps) == [0]
    assert names_beside(path) == ["run.json"]


def test_a_forgotten_writer_does_not_block(path):
    gc.disable()
    try:
        cycle = [LogWriter(path, HEADER)]
        cycle.append(cycle)
        cycle[0].append(loss(0))
        del cycle
        assert list(write(path, resume=True).earlier.steps) == [0]
    finally:
        gc.enable()


def test_syncs_without_a_further_record(path, monkeypatch):
    syncs = queue.Queue()
    monkeypatch.setattr("cockpit.log.array_file.SYNC_SECONDS", 0.01)
    monkeypatch.setattr(os, "fsync", lambda _: syncs.put(threading.current_thread()))
    with contextlib.closing(LogWriter(path, HEADER)):
        assert syncs.get(timeout=60) is not threading.current_thread()


def test_a_full_disk_warns_once_stays_valid_and_catches_up(path):
    writer = LogWriter(path, HEADER)
    with pytest.warns(LogWarning, match="earlier records are safe") as caught:
        with disk_with_room_for(len(log_text(loss(0), loss(1))) + 10):
            for step in range(200):
                writer.append(loss(step))
            writer.flush()
            assert path.read_text() == log_text(loss(0), loss(1))
        writer.close()
    assert len(caught) == 1
    assert path.read_text() == log_text(*map(loss, range(200)))


def test_closing_with_no_room_anywhere_says_what_is_lost_and_frees_the_path(path, spare):
    with pytest.warns(LogWarning) as caught, disk_with_room_for(len(log_text(loss(0)))):
        write(path, loss(0), loss(1), loss(2))
    assert "lacks its last 2 records; they are lost" in str(caught[-1].message)
    assert list(write(path, resume=True).earlier.steps) == [0]
    assert not list(spare.iterdir())


@pytest.mark.parametrize("forgotten", [False, True])
def test_closing_on_a_full_disk_saves_the_log_elsewhere(path, spare, monkeypatch, forgotten):
    writer = LogWriter(path, HEADER)
    writer.append(loss(0))
    with monkeypatch.context() as patch, pytest.warns(LogWarning) as caught:
        patch.setattr("cockpit.log.array_file._write_at", no_space)
        writer.append(loss(1))
        if not forgotten:
            writer.close()
        del writer
        gc.collect()
    (saved,) = spare.iterdir()
    assert saved.read_text() == log_text(loss(0), loss(1))
    assert str(caught[-1].message).endswith(f"last 1 record; the whole log is in {saved}")


def test_resume_takes_its_log_at_any_size(path, monkeypatch):
    write(path, *({"step": step, "metrics": {"text": "x" * 10**5}} for step in range(11)))
    monkeypatch.setenv("COCKPIT_MAX_LOG_MB", "1")
    with pytest.raises(LogError, match="over the limit"):
        read_log(path)
    assert list(write(path, resume=True).earlier.metrics) == list(range(11))
    path.write_bytes(gzip.compress(b" " * 10**7))
    with pytest.raises(LogError, match="over the limit"):
        write(path, resume=True)


def test_a_disk_too_full_for_the_file_itself(path, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(LogWarning, match="No space"):
        patch.setattr(os, "open", no_space)
        writer = LogWriter(path, HEADER)
        writer.append(loss(0))
    writer.close()
    assert path.read_text() == log_text(loss(0))


def interrupt_next_write(monkeypatch, interruption):
    real_write = os.write

    def write_half(descriptor, data):
        monkeypatch.setattr(os, "write", real_write)
        written = real_write(descriptor, data[: len(data) // 2])
        interruption()
        return written

    monkeypatch.setattr(os, "write", write_half)


def test_ctrl_c_inside_a_write_loses_and_repeats_nothing(path, monkeypatch):
    def ctrl_c():
        raise KeyboardInterrupt

    writer = LogWriter(path, HEADER)
    interrupt_next_write(monkeypatch, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        writer.append(loss(0))
    writer.close()
    assert path.read_text() == log_text(loss(0))


@pytest.mark.parametrize("exits", [False, True])
def test_a_signal_handler_may_append_and_close_inside_a_write(path, monkeypatch, exits):
    def handler():
        writer.append(loss(1))
        writer.close()
        if exits:
            raise SystemExit

    writer = LogWriter(path, HEADER)
    interrupt_next_write(monkeypatch, handler)
    with contextlib.suppress(SystemExit):
        writer.append(loss(0))
    assert path.read_text() == log_text(loss(0), loss(1))
    assert write(path, resume=True).earlier is not None


@pytest.mark.filterwarnings("error::cockpit.log.LogWarning")
def test_a_reader_sees_a_whole_log_while_it_grows(path, monkeypatch):
    writer, real_fstat, steps = LogWriter(path, HEADER), os.fstat, itertools.count()

    def fstat_between_appends(descriptor):
        writer.append(loss(next(steps)))
        status = real_fstat(descriptor)
        writer.append(loss(next(steps)))
        return status

    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", fstat_between_appends)
        assert list(read_log(path).steps) == [0]


def test_threads_may_share_a_writer(path):
    writer = LogWriter(path, HEADER)

    def append_from(first):
        for step in range(first, 400, 4):
            writer.append(loss(step))

    threads = [threading.Thread(target=append_from, args=(first,)) for first in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(record["step"] for record in strict_json(path)[1:]) == list(range(400))
