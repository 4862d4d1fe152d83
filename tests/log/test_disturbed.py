"""A log whose file someone else removes, moves or changes during the run."""

import gc
import json
import shutil

import pytest

from cockpit import Cockpit
from cockpit.checks.monitor import NanCase
from cockpit.log import LogError, LogWarning, LogWriter, read_log
from tests.log.samples import HEADER, log_text, loss
from tests.released import build, train


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "run.json"


def replace_by(path, text):
    path.with_name("draft").write_text(text)
    path.with_name("draft").replace(path)


def texts_beside(path):
    return {file.name: file.read_text() for file in path.parent.iterdir()}


HARMLESS = {
    "removed": lambda path: path.unlink(),
    "folder removed": lambda path: shutil.rmtree(path.parent),
    "moved": lambda path: path.rename(path.parent.with_name("elsewhere.json")),
    "folder moved": lambda path: path.parent.rename(path.parent.with_name("elsewhere")),
    "replaced by a copy": lambda path: replace_by(path, path.read_text()),
    "replaced by an earlier copy": lambda path: replace_by(path, log_text(loss(0))),
    "overwritten with an earlier copy": lambda path: path.write_text(log_text(loss(0))),
    "emptied": lambda path: path.write_text(""),
    "cut": lambda path: path.write_text(path.read_text()[:-20]),
}


@pytest.mark.parametrize("disturb", HARMLESS.values(), ids=HARMLESS)
@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("then", ["append", "flush", "close"])
def test_the_whole_log_comes_back_to_its_path(path, disturb, resumed, then):
    records, writer = [loss(0), loss(1), loss(2)], LogWriter(path, HEADER)
    for record in records:
        if resumed and record == loss(2):
            writer.close()
            writer = LogWriter(path, HEADER, resume=True)
        writer.append(record)
    disturb(path)
    records += [loss(3)] if then == "append" else []
    with pytest.warns(LogWarning, match="is written again$"):
        getattr(writer, then)(*records[3:])
    assert texts_beside(path) == {"run.json": log_text(*records)}
    writer.close()


def test_the_log_is_locked_again(path):
    writer = LogWriter(path, HEADER)
    path.unlink()
    with pytest.warns(LogWarning):
        writer.append(loss(0))
    with pytest.raises(LogError, match="another Cockpit"):
        LogWriter(path, HEADER)


@pytest.mark.parametrize("put", [replace_by, lambda path, text: path.write_text(text)])
@pytest.mark.parametrize(
    "text", [json.dumps([HEADER, loss(0)], indent=1), log_text(loss(0)).replace("1.0", "2.0")]
)
def test_an_edit_is_kept_under_a_numbered_name(path, put, text):
    writer = LogWriter(path, HEADER)
    writer.append(loss(0))
    put(path, text)
    with pytest.warns(LogWarning, match="is now run.old1.json"):
        writer.close()
    assert texts_beside(path) == {"run.json": log_text(loss(0)), "run.old1.json": text}


def test_a_second_run_that_took_the_free_path_keeps_it(path):
    first = LogWriter(path, HEADER)
    first.append(loss(0))
    shutil.rmtree(path.parent)
    second = LogWriter(path, HEADER)
    with pytest.warns(LogWarning, match="run.old1.json: goes on with the log of run.json"):
        first.append(loss(1))
    second.append(loss(5))
    first.close(), second.close()
    expected = {"run.json": log_text(loss(5)), "run.old1.json": log_text(loss(0), loss(1))}
    assert texts_beside(path) == expected


def test_records_wait_while_a_file_is_in_the_place_of_the_folder(path):
    writer = LogWriter(path, HEADER)
    shutil.rmtree(path.parent)
    path.parent.touch()
    with pytest.warns(LogWarning, match="cannot be written"):
        writer.append(loss(0))
    path.parent.unlink()
    with pytest.warns(LogWarning, match="written again"):
        writer.close()
    assert path.read_text() == log_text(loss(0))


def test_a_forgotten_writer_does_not_bring_its_folder_back(path):
    writer = LogWriter(path, HEADER)
    shutil.rmtree(path.parent)
    del writer
    gc.collect()
    assert not path.parent.exists()


@pytest.mark.filterwarnings("ignore::cockpit.errors.CockpitWarning")
def test_a_run_keeps_its_steps_and_its_first_nan(path):
    model, optimizer = build()
    cockpit = Cockpit(model, path, 1, quantities=[], optimizer=optimizer)
    train(cockpit, model, optimizer, range(3), spoiled=2)
    shutil.rmtree(path.parent)
    with pytest.warns(LogWarning, match="written again"):
        train(cockpit, model, optimizer, range(3, 5))
        cockpit.close()
    assert read_log(path).vitals["loss"].steps == list(range(5))
    assert NanCase.load(path.with_name("run.nan.pt")).step == 2
