import code
import io
import logging
import math
import runpy
import sys
from pathlib import Path

import pytest
import torch

from cockpit import probes

LINE = "float32[2] cpu | all 1\n"


def shown(monkeypatch, capsys, source, mode="exec", handlers=()):
    """All that a user sees whose root logger has these handlers."""
    names = {"probes": probes, "x": torch.ones(2)}
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", list(handlers))
        patch.setattr(sys, "displayhook", sys.__displayhook__)
        code.InteractiveInterpreter(names).runsource(source, symbol=mode)
    return "".join(capsys.readouterr())


@pytest.mark.parametrize("configured", [False, True])
@pytest.mark.parametrize(
    ("source", "mode"),
    [
        ("probes.summary(x)", "exec"),
        ("probes.summary(x)", "single"),
        ("probes.summary(*[x], **{'name': ''})", "single"),
        ("found = probes.summary(x)", "single"),
    ],
)
def test_a_result_is_shown_once(monkeypatch, capsys, source, mode, configured):
    handlers = [logging.StreamHandler()] if configured else [logging.NullHandler()]
    assert shown(monkeypatch, capsys, source, mode, handlers) == LINE


def test_a_handler_of_the_users_takes_over(monkeypatch, capsys):
    handler = logging.StreamHandler(file := io.StringIO())
    assert shown(monkeypatch, capsys, "probes.summary(x)", handlers=[handler]) == ""
    assert file.getvalue() == LINE


def test_trouble_is_a_warning_from_the_users_line(caplog):
    probes.summary(torch.ones(1), "100%s")
    probes.summary(torch.tensor(math.nan))
    probes.summary(torch.tensor(math.nan), quiet=True)
    assert [record.levelname for record in caplog.records] == ["INFO", "WARNING"]
    assert {(record.name, record.pathname) for record in caplog.records} == {
        ("cockpit.probes", __file__)
    }
    assert caplog.messages[0].startswith("100%s: ")


@pytest.mark.slow
def test_a_notebook_shows_each_result_once():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    sources = [
        "import torch; from cockpit import probes; x = torch.ones(2)",
        "probes.summary(x)",
        "probes.summary(x)\nx = x",
        "probes.summary({'a': x})",
        "probes.break_if(True);",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.NotebookClient(notebook, timeout=300).execute()
    texts = [
        [o.get("text") or o.data["text/plain"] + "\n" for o in c.outputs] for c in notebook.cells
    ]
    assert texts[1:4] == [[LINE], [LINE], [f"a: {LINE}"]]
    assert "the run goes on" in texts[4][0]


def test_the_example_finds_what_it_plants(caplog, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["10_probes.py"])
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples" / "10_probes.py"), run_name="__main__"
    )
    for finding in (
        "head raised RuntimeError",
        "not on meta",
        "SqrtBackward0",
        "vanishing",
        "graph alive: +",
    ):
        assert finding in caplog.text
