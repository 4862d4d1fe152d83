import runpy
import sys
from pathlib import Path

import pytest

from tests.data.idx_samples import write_folder
from tests.data.panels import is_drawn

STUDIES = Path(__file__).parents[1] / "examples" / "case_studies"

pytestmark = pytest.mark.filterwarnings("error::cockpit.errors.CockpitWarning")


@pytest.fixture
def study(tmp_path, monkeypatch, capsys):
    """Run a case study in an empty folder. Returns its variables, and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(STUDIES)

    def run(name, *options):
        monkeypatch.setattr(sys, "argv", [name, *map(str, options)])
        variables = runpy.run_path(str(STUDIES / f"{name}.py"), run_name="__main__")
        printed = capsys.readouterr().out
        assert variables["finding"] in printed
        assert [panel.message for panel in variables["screen"].panels if not panel.charts] == []
        assert is_drawn(Path("runs", name, f"{name}.png"))
        return variables, printed

    yield run
    sys.modules.pop("training", None)


def test_raw_pixels_widen_the_histogram(study):
    found, printed = study("input_scale", "--steps", 4)
    assert found["reach"][255] > 30 * found["reach"][1]
    assert "Data: the embedded digits" in printed


def test_sigmoids_starve_the_first_layer(study):
    found, _ = study("vanishing_gradients", "--steps", 6)
    assert found["share"]["Sigmoid"] < 0.01 < 0.3 < found["share"]["ReLU"]


@pytest.mark.slow
def test_the_best_rate_steps_further_than_the_smallest(study):
    found, _ = study("alpha_and_accuracy", "--steps", 60)
    alpha, test, best = found["alpha"].mean(axis=1), found["test"].mean(axis=1), found["best"]
    assert alpha[0] < min(alpha[best], -0.3) and test[best] > test[0] + 0.3


def test_a_folder_of_idx_files_is_used_and_named(study, tmp_path):
    (tmp_path / "mine").mkdir()
    write_folder(tmp_path / "mine")
    _, printed = study("input_scale", "--steps", 4, "--idx", "mine")
    assert "Data: mine" in printed


def test_missing_data_is_never_replaced(study):
    with pytest.raises(SystemExit, match="absent: no such folder"):
        study("input_scale", "--idx", "absent")
