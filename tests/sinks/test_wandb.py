import math
import subprocess
import sys
from pathlib import Path

import pytest

wandb = pytest.importorskip("wandb")

from cockpit.log import Log  # noqa: E402
from cockpit.sinks import Sinks, WandbSink  # noqa: E402
from tests.log.samples import vitals  # noqa: E402
from tests.sinks.readers import wandb_records, wandb_rows  # noqa: E402
from tests.sinks.training import curve, send_an_infinite_noise_scale, train  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::cockpit.errors.CockpitWarning")


@pytest.fixture(autouse=True)
def no_service_left():
    yield
    wandb.teardown()


def stored():
    return sorted(Path().glob("wandb/offline-run-*/run-*.wandb"))


def column(rows, key):
    return {row["cockpit/step"]: row[key] for row in rows if key in row}


@pytest.mark.parametrize("with_step", [True, False])
def test_it_joins_the_active_run_and_costs_the_user_no_value(with_step):
    def own(step):
        run.log({"own": step}, step=step if with_step else None)

    with wandb.init() as run:
        log, state = train(WandbSink(panel=False), range(12), after_step=own)
        run.log({"after": 1})
    assert state == train((), range(12), path=None)[1]
    rows = wandb_rows(*stored())
    assert [row["own"] for row in rows if "own" in row] == list(range(12))
    assert rows[-1]["after"] == 1
    for key in ("alpha", "norm_test"):
        assert column(rows, f"cockpit/{key}") == curve(log, key)
    steps = [row["cockpit/step"] for row in rows if "cockpit/step" in row]
    assert steps == sorted(set(steps))
    assert column(rows, "cockpit/gradient_elements.values")[2] == log.steps[2]["hist_1d"]
    metrics = [record.metric for record in wandb_records(*stored()) if record.HasField("metric")]
    assert ("cockpit*", "cockpit/step") in [(m.glob_name, m.step_metric) for m in metrics]
    (page,) = Path().glob("wandb/offline-run-*/files/media/html/cockpit/events*")
    assert "&lt;b&gt;last" in page.read_text()


@pytest.mark.parametrize("every", [1, 7, 100])
@pytest.mark.parametrize("with_step", [True, False])
def test_late_vitals_keep_their_steps_and_cost_the_user_no_value(with_step, every):
    with wandb.init() as run:
        sinks = Sinks(WandbSink(panel=False))
        sinks.open(Log())
        for step in range(60):
            if step % 15 == 0:
                sinks.write({"step": step, "values": {"alpha": 0.5}})
            if step % 20 == 19:
                sinks.write(vitals(step - 19, loss=list(range(step - 19, step + 1))))
            if step % every == 0:
                run.log({"own": step}, step=step if with_step else None)
        sinks.close()
    rows, name = wandb_rows(*stored()), "cockpit/vitals/loss"
    assert [row["own"] for row in rows if "own" in row] == list(range(0, 60, every))
    assert list(column(rows, "cockpit/alpha")) == [0, 15, 30, 45]
    found = [(row["cockpit/vitals/step"], row[name]) for row in rows if name in row]
    assert found == [(step, step) for step in range(60)]
    metrics = [record.metric for record in wandb_records(*stored()) if record.HasField("metric")]
    assert (name, "cockpit/vitals/step") in [(m.name, m.step_metric) for m in metrics]


@pytest.mark.slow
def test_a_run_of_its_own_which_a_resumed_log_continues():
    log, state = train(WandbSink(project="mine"))
    assert wandb.run is None and state == train((), path=None)[1]
    (first,) = stored()
    assert column(wandb_rows(first), "cockpit/alpha") == curve(log, "alpha")
    (run, *_) = (record.run for record in wandb_records(first) if record.HasField("run"))
    assert (run.project, run.display_name) == ("mine", "run")
    assert len(list(first.parent.glob("files/media/images/cockpit/panel*.png"))) == 1
    train(WandbSink(project="mine", panel=False), range(8, 10), resume=True)
    assert [file.name for file in stored()] == [first.name] * 2


def test_a_run_that_the_user_finishes_early():
    run = wandb.init()
    with pytest.warns(UserWarning, match="WandbSink failed"):
        log, _ = train(WandbSink(run, panel=False), after_step=lambda s: s == 3 and run.finish())
    assert len(log.steps) == 4


@pytest.mark.slow
def test_lightnings_logger():
    loggers = pytest.importorskip("lightning.pytorch.loggers")
    logger = loggers.WandbLogger(offline=True)
    log, _ = train(logger, after_step=lambda step: logger.log_metrics({"own": step}, step))
    logger.experiment.finish()
    rows = wandb_rows(*stored())
    assert column(rows, "cockpit/alpha") == curve(log, "alpha")
    assert [row["own"] for row in rows if "own" in row] == list(range(8))


def own_values(rows):
    return [(row["_step"], row["own"]) for row in rows if "own" in row]


@pytest.mark.parametrize("first_epoch", [0, 1])
def test_a_user_who_counts_epochs_keeps_every_value_at_its_step(first_epoch):
    def own(step):
        if step % 10 == 9:
            wandb.log({"own": step}, step=first_epoch + step // 10)

    with wandb.init():
        first, _ = train(WandbSink(panel=False), range(20), after_step=own)
        second, _ = train(WandbSink(panel=False), range(20, 30), after_step=own)
        own(39)
    rows = wandb_rows(*stored())
    assert own_values(rows) == [(first_epoch + e, 10 * e + 9) for e in range(4)]
    expected = curve(first, "norm_test") | curve(second, "norm_test")
    assert column(rows, "cockpit/norm_test") == expected
    assert [row["cockpit/vitals/step"] for row in rows if "cockpit/vitals/loss" in row] == [
        *range(30)
    ]


@pytest.mark.parametrize("with_step", [True, False])
def test_rows_go_out_during_training_for_a_user_who_logs_rarely(with_step):
    def own(step):
        if step % 10 == 9:
            run.log({"own": step}, step=step if with_step else None)

    with wandb.init() as run:
        train(WandbSink(panel=False), range(40), after_step=own)
    rows = wandb_rows(*stored())
    before_the_last = rows[: [row.get("own") for row in rows].index(39)]
    assert set(column(before_the_last, "cockpit/norm_test")) >= set(range(0, 26, 2))


def test_a_first_step_after_cockpits_rows_is_not_dropped():
    with wandb.init() as run:
        train(WandbSink(panel=False))
        run.log({"own": 5}, step=1)
    assert [(row["step"], row["own"]) for row in wandb_rows(*stored()) if "own" in row] == [(1, 5)]


def test_an_infinite_noise_scale():
    with wandb.init():
        send_an_infinite_noise_scale(WandbSink(panel=False))
    rows = wandb_rows(*stored())
    assert column(rows, "cockpit/noise_scale") == {0: math.inf, 1: 30}
    assert column(rows, "cockpit/noise_scale_high") == {0: math.inf, 1: 50}
    assert column(rows, "cockpit/noise_scale_low") == {0: 20, 1: 20}


@pytest.mark.slow
def test_rows_that_wait_go_out_if_the_run_is_never_finished(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    code = """
import wandb
from cockpit.sinks import WandbSink
from tests.sinks.training import train
wandb.init()
train(WandbSink(panel=False), after_step=lambda step: wandb.log({"own": step}, step=step // 4))
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    rows = wandb_rows(*stored())
    assert own_values(rows) == [(0, 3), (1, 7)]
    assert list(column(rows, "cockpit/norm_test")) == [0, 2, 4, 6]
