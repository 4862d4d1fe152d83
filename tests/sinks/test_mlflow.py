import math
import shutil
import sys
from pathlib import Path

import pytest

mlflow = pytest.importorskip("mlflow")

from cockpit.sinks import MlflowSink  # noqa: E402
from cockpit.sinks.mlflow import metric_name  # noqa: E402
from tests.sinks.training import curve, send_an_infinite_noise_scale, train  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::cockpit.errors.CockpitWarning")


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    file = tmp_path_factory.mktemp("mlflow") / "store.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(file.parent)
        mlflow.MlflowClient(f"sqlite:///{file}").search_experiments()
    return file


@pytest.fixture
def client(empty_store, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shutil.copy(empty_store, tmp_path)}")
    return mlflow.MlflowClient()


def history(client, run, key):
    return {metric.step: metric.value for metric in client.get_metric_history(run.info.run_id, key)}


def test_names_are_valid_and_stay_apart():
    from mlflow.utils.validation import _validate_metric_name

    names = ["a/b.c", "a[0]", "a(0)", "a/../b", "a//b", "a/", "层", "x" * 300, "x" * 301]
    for name in names:
        _validate_metric_name(metric_name(name))
    assert metric_name("a/b.c") == "a/b.c" and len(set(map(metric_name, names))) == len(names)


@pytest.mark.slow
def test_it_joins_the_active_run_and_leaves_it_running(client):
    with mlflow.start_run() as run:
        log, state = train("mlflow")
        assert client.get_run(run.info.run_id).info.status == "RUNNING"
    assert state == train((), path=None)[1]
    for key in ("alpha", "norm_test"):
        assert history(client, run, f"cockpit/{key}") == curve(log, key)
    assert math.isnan(history(client, run, metric_name("cockpit.metrics/odd [name]%"))[8])
    folder = Path(client.download_artifacts(run.info.run_id, "cockpit"))
    assert (folder / "panel_00000008.png").read_bytes().startswith(b"\x89PNG")
    assert "step 8: checkpoint" in (folder / "events_from_00000000.txt").read_text()


@pytest.mark.slow
def test_a_run_of_its_own_which_a_resumed_log_continues(client):
    train(MlflowSink(experiment="mine", panel=False))
    log, _ = train(MlflowSink(experiment="mine", panel=False), range(8, 12), resume=True)
    (run,) = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert (run.info.run_name, run.info.status) == ("run", "FINISHED")
    assert history(client, run, "cockpit/norm_test") == curve(log, "norm_test")
    assert mlflow.active_run() is None


@pytest.mark.slow
def test_a_run_that_does_not_exist(client):
    with pytest.warns(UserWarning, match="MlflowSink failed with .*not found"):
        log, _ = train(MlflowSink("0" * 32, panel=False))
    assert len(log.steps) == 4


@pytest.mark.slow
def test_lightnings_logger(client):
    loggers = pytest.importorskip("lightning.pytorch.loggers")
    log, _ = train(logger := loggers.MLFlowLogger(tracking_uri=client.tracking_uri))
    assert history(client, client.get_run(logger.run_id), "cockpit/alpha") == curve(log, "alpha")


@pytest.mark.slow
def test_an_infinite_noise_scale(client):
    run = client.create_run("0")
    send_an_infinite_noise_scale(MlflowSink(run, panel=False))
    # MLflow's SQL store has no infinity.
    assert history(client, run, "cockpit/noise_scale") == {0: sys.float_info.max, 1: 30}
    assert history(client, run, "cockpit/noise_scale_high") == {0: sys.float_info.max, 1: 50}
    assert history(client, run, "cockpit/noise_scale_low") == {0: 20, 1: 20}
