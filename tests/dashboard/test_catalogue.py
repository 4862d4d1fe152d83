import gzip
import json
import os

import pytest

from cockpit.dashboard.run_registry import Catalogue
from cockpit.log import LogError
from tests.dashboard.runs import Training, client_of


@pytest.fixture
def outside(tmp_path):
    run = Training(tmp_path / "private" / "secret").train(77)
    run.close()
    return run.path


def test_a_folder_lists_logs_of_every_layout_and_nothing_else(training):
    folder, text = training.path.parent, training.path.read_text()
    for name in ("deep/er/run10.json", "deep/er/run2.json", ".hidden/b.json", "notes.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "a.json.gz").write_bytes(gzip.compress(text.encode()))
    (folder / "packed.json.gz").write_bytes(gzip.compress(text.encode()))
    (folder / "wide.json").write_text(json.dumps(json.loads(text), indent=2), encoding="utf-16")
    (folder / "old.json").write_text('{"0": {"Loss": 2.0}}')
    (folder / "config.json").write_text('{"api_key": "hunter2"}')
    (folder / "broken.json.gz").write_bytes(b"\x1f\x8b nonsense")
    os.mkfifo(folder / "pipe.json")
    catalogue = Catalogue(folder)
    assert list(catalogue.scan().times) == [
        "a",
        "deep/er/run2",
        "deep/er/run10",
        "old",
        "packed",
        "wide",
    ]
    assert catalogue.locate("a") == training.path


def test_links_out_of_the_folder_are_not_listed(training, outside):
    folder = training.path.parent
    (folder / "file.json").symlink_to(outside)
    (folder / "folder").symlink_to(outside.parent)
    (folder / "loop.json").symlink_to(folder / "loop.json")
    (folder / "latest.json").symlink_to(training.path)
    assert list(Catalogue(folder).scan().times) == ["a", "latest"]


def test_a_folder_that_turns_into_a_link_is_not_followed(tmp_path, outside):
    Training(tmp_path / "runs" / "sub" / "secret").train(1).close()
    catalogue = Catalogue(tmp_path / "runs")
    assert list(catalogue.scan().times) == ["sub/secret"]
    (tmp_path / "runs" / "sub").rename(tmp_path / "moved")
    (tmp_path / "runs" / "sub").symlink_to(outside.parent)
    with pytest.raises(LogError):
        catalogue.locate("sub/secret")


def test_a_watched_log_that_turns_into_a_link_is_gone(training, outside, served):
    with client_of(served(training.path.parent)) as client:
        client.watch(run="a").until_step(39)
        training.close()
        training.path.unlink()
        training.path.symlink_to(outside)
        state = client.until(lambda state: "is gone" in state["status"]["text"])
    assert state["head"]["span"] == [0, 39]


def test_a_name_is_never_a_path(training, outside, served):
    with client_of(served(training.path.parent)) as client:
        for name in ("../private/secret", str(outside), "a.json", "a\0"):
            state = client.watch(run=name).until(lambda state, name=name: state["run"] == name)
            assert "no such run" in state["status"]["text"]
            assert "head" not in state


def test_a_log_that_shares_the_folders_name_is_outside_it(training, tmp_path):
    Training(tmp_path / "runs.json").train(1).close()
    assert list(Catalogue(tmp_path / "runs").scan().times) == ["a"]


def test_a_named_log_does_not_open_its_neighbours(training, served):
    Training(training.path.with_name("b")).train(5).close()
    with client_of(served(training.path)) as client:
        state = client.watch(run="b", view="compare", compared=["b"]).until_step(39)
    assert (state["runs"], state["sheet"]["panels"]) == ([["a", "a"]], {})


@pytest.mark.parametrize("target", ["later", "later/a"])
def test_neither_folder_nor_log_need_exist_yet(tmp_path, served, target):
    with client_of(served(tmp_path / target)) as client:
        client.watch().until(lambda state: "Waiting" in state["status"]["text"])
        Training(tmp_path / "later" / "a").train(3).close()
        assert client.until_step(2)["run"] == "a"
