import nbformat
import pytest
from nbclient import NotebookClient

CELL = """
from torch.optim import SGD
from cockpit.runners.scheduled_runner import ScheduleCockpitRunner

runner = ScheduleCockpitRunner(SGD, {"lr": {"type": float, "default": 0.1}}, "economy")
result = runner.run("quadratic_deep", num_epochs=1, plot_interval=1, save_final_plot=False)
"""


@pytest.mark.slow
def test_in_a_real_kernel_the_panel_appears_and_nothing_is_said_of_flags(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    NotebookClient(notebook, startup_timeout=300).execute(cwd=tmp_path)
    outputs = notebook.cells[0].outputs
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert "ignores" not in "".join(output.get("text", "") for output in outputs)
    assert len(list(tmp_path.glob("results/quadratic_deep/SGD/*/*.json"))) == 1
