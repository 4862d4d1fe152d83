"""Version 0.1.0 wrote these with `train(folder, **OPTIONS)`, once whole and once up to step 7."""

import json
import shutil

import numpy as np
import pytest

from cockpit import CockpitWarning, read_log
from cockpit.comparison import compare
from cockpit.runners.results import find_result, log_of
from tests.released import FOLDER
from tests.runners.interruptible import train

# The name of a checkpoint depends on the absolute `data_dir`, which this problem does not read.
OPTIONS = {"data_dir": "/data", "track_interval": 4}
FINISHED, INTERRUPTED = FOLDER / "runner" / "finished", FOLDER / "runner" / "interrupted"

pytestmark = pytest.mark.filterwarnings("error::cockpit.log.errors.LogWarning")


@pytest.fixture
def result_file():
    return find_result(FINISHED, "tiny", "Adam", {"lr": 0.05}, batch_size=8, num_epochs=3)


def test_a_result_and_its_log_open_whole(result_file):
    result, log = json.loads(result_file.read_text()), read_log(log_of(result_file))
    assert log.series("valid_loss") == ([0, 3, 6, 9], result["valid_losses"])
    assert log.series("mini_batch_loss") == ([0, 4, 8], result["minibatch_train_losses"][::4])
    for record in json.loads(log_of(result_file).read_text()):
        if "values" in record:
            assert record["values"].keys() <= log.steps[record["step"]].keys()
    (comparison,) = compare(FINISHED)
    assert f"{result['test_accuracies'][-1]:.2%}" in str(comparison)


def test_a_finished_run_is_skipped(tmp_path, result_file):
    with pytest.warns(CockpitWarning, match="do not say what code and data"):
        result, runner = train(shutil.copytree(FINISHED, tmp_path / "a"), skip_if_exists=True)
    assert (result, runner.result_file.name) == (None, result_file.name)


def test_an_interrupted_run_resumes_in_its_log(tmp_path, result_file):
    folder, steps = shutil.copytree(INTERRUPTED, tmp_path / "a"), []
    (log_file,) = folder.rglob("*__log.json")
    with pytest.warns(CockpitWarning, match="does not say what code and data"):
        result, runner = train(folder, steps.append, **OPTIONS)
    assert steps == [6, 7, 8]
    assert {p for p in folder.rglob("*") if p.is_file()} == {runner.result_file, log_file}
    result["training_params"]["quantities"].remove("attention_logits")  # which the release lacked
    # Another processor may round float32 differently.
    for key, value in json.loads(result_file.read_text()).items():
        assert result[key] == (pytest.approx(value, rel=1e-5) if "losses" in key else value)
    log, unbroken = read_log(log_file), read_log(log_of(result_file))
    for key in ("mini_batch_loss", "d2init", "valid_loss"):
        assert log.series(key).steps == unbroken.series(key).steps
        np.testing.assert_allclose(log.series(key).values, unbroken.series(key).values, rtol=1e-5)


def test_a_result_joins_new_seeds_only_with_a_warning(tmp_path):
    train(folder := shutil.copytree(FINISHED, tmp_path / "a"), random_seed=1, quantities=[])
    with pytest.warns(CockpitWarning, match="unknown code and data: 1 result"):
        (comparison,) = compare(folder)
    assert [len(setting.runs) for setting in comparison.settings] == [2]
