"""The panel in a real Jupyter kernel."""

import base64

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("ipykernel")

TRAINING = """
from cockpit import CockpitPlotter, Log
log = Log()
plotter = CockpitPlotter(log)
for step in range(200):
    log.add({"step": step, "values": {"mini_batch_loss": 1 / (1 + step)}})
    plotter.plot()
"""


def test_each_cell_shows_one_picture_that_ends_up_to_date(monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    sources = [TRAINING, "%matplotlib inline\nplotter.plot()", "plotter.plot(show_plot=False)"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.NotebookClient(notebook, timeout=120).execute()
    assert [len(cell.outputs) for cell in notebook.cells] == [1, 1, 1]
    in_loop, afterwards, as_value = (cell.outputs[0].data["image/png"] for cell in notebook.cells)
    assert base64.b64decode(in_loop).startswith(b"\x89PNG")
    assert in_loop == afterwards == as_value
