"""What sinks are given, and that nothing they do reaches training."""

import io
import math
import os
import random
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from cockpit.errors import CockpitWarning
from cockpit.log import Log, header
from cockpit.sinks import Sink, Sinks, dispatch
from tests.log.samples import vitals
from tests.sinks.training import curve, train

pytestmark = pytest.mark.filterwarnings("error::cockpit.errors.CockpitWarning")


def scalars(reports, name):
    return {report.step: report.scalars[name] for report in reports if name in report.scalars}


def reports_of(*records, names=("a", "b")):
    log, reports = Log(), []
    log.add(header([{"name": name, "shape": [1]} for name in names]))
    sinks = Sinks(reports.append)
    sinks.open(log)
    for record in records:
        log.add(record)
        sinks.write(record)
    sinks.close()
    return reports


def test_a_function_gets_the_numbers_of_the_log():
    log, _ = train((reports := []).append)
    for key in ("mini_batch_loss", "alpha", "norm_test"):
        assert scalars(reports, f"cockpit/{key}") == curve(log, key) != {}
    norms = curve(log, "grad_norm")
    total = {step: np.linalg.norm(parts) for step, parts in norms.items()}
    assert scalars(reports, "cockpit/grad_norm") == pytest.approx(total)
    assert scalars(reports, "cockpit.grad_norm/3.bias") == {s: v[3] for s, v in norms.items()}
    assert scalars(reports, "cockpit.metrics/valid_loss") == {8: 0.5}
    (histogram,) = (r.histograms for r in reports if r.step == 2 and r.histograms)
    assert histogram["cockpit/gradient_elements"] == (
        log.steps[2]["hist_1d"],
        log.steps[2]["edges"],
    )


def losses(reports):
    name = "cockpit/vitals/loss"
    return [(report.step, report.scalars[name]) for report in reports if name in report.scalars]


def test_the_vitals_of_each_step_arrive_once_and_in_order():
    reports = reports_of(
        {"step": 2, "values": {"mini_batch_loss": 3.0, "grad_norm": [3.0, 4.0]}},
        vitals(0, loss=[1.0, None, 3.0, 0.5], grad_norm=[7.0, 6.0, 5.0, None]),
        vitals(2, loss=[3.0, 4.0, 5.0], learning_rate=[None, None, 0.1]),
    )
    assert losses(reports) == [(0, 1), (2, 3), (3, 4), (4, 5)]
    assert scalars(reports, "cockpit/vitals/grad_norm") == {0: 7, 1: 6, 2: 5}
    assert scalars(reports, "cockpit/vitals/learning_rate") == {4: 0.1}
    assert scalars(reports, "cockpit/grad_norm") == {2: 5}


@pytest.mark.parametrize(
    ("step", "expected"), [(1, [(0, 1), (1, 2), (1, 9)]), (3, [(0, 1), (1, 2), (2, 3), (3, 9)])]
)
def test_the_vitals_go_on_from_where_training_resumes(step, expected):
    resumed = {"step": step, "resume": True}
    reports = reports_of(vitals(0, loss=[1.0, 2.0, 3.0]), resumed, vitals(step, loss=[9.0]))
    assert losses(reports) == expected
    assert reports[-2].resumed


def test_what_a_curve_cannot_show_is_told_once():
    notes = {"trace": {"method": ["estimate"], "stderr": 0.5}, "max_ev": {"skipped": "too large"}}
    first, second = reports_of(
        *({"step": n, "values": {"trace": [1, 2]}, "notes": notes} for n in (0, 1))
    )
    parts = {"cockpit.trace/a": 1, "cockpit.trace/b": 2, "cockpit/trace_stderr": 0.5}
    assert first.scalars == second.scalars == {"cockpit/trace": 3, **parts}
    assert first.texts == {"cockpit/notes": "trace: estimate\nmax_ev: skipped: too large"}
    assert second.texts == {}


def test_findings_and_rare_events_are_texts_and_the_rest_is_left_out():
    finding = {"code": "dead_units", "severity": "warning", "where": "a", "message": "Most."}
    reports = reports_of(
        {"step": 0, "observations": {"units": {"a": 1.0}}},
        {"step": 0, "event": "training_loss", "data": {"loss": 1.0}},
        {"step": 1, "finding": finding | {"fix": "Wake them."}},
        {"step": 2, "event": "checkpoint", "data": {"path": "a.pt"}},
        {"step": 3, "finding": {"code": "dead_units", "where": "a", "withdrawn": True}},
    )
    assert [report.texts for report in reports] == [
        {"cockpit/findings": "warning: dead_units in a. Most. Fix: Wake them."},
        {"cockpit/events": 'checkpoint {"path": "a.pt"}'},
        {"cockpit/findings": "withdrawn: dead_units in a"},
    ]


def test_odd_metrics_cost_nothing_else():
    metrics = {"huge": 10**400, "text": "a", "none": None, "nested": {"x": [1, 2]}, "fine": 1}
    (report,) = reports_of({"step": 0, "metrics": metrics})
    named = {name.partition("/")[2]: value for name, value in report.scalars.items()}
    assert named == {"huge": math.inf, "nested/x/0": 1, "nested/x/1": 2, "fine": 1}


class Failing(Sink):
    def __init__(self, method, runs_in, error=OSError):
        self.method, self.runs_in, self.error = method, runs_in, error

    def _fail(self, method):
        if method == self.method:
            raise self.error("no luck")

    def resolved(self):
        self._fail("resolved")
        return self

    def open(self, logpath, resumed):
        self._fail("open")

    def write(self, report):
        if self.method == "die":
            os._exit(1)
        self._fail("write")

    def flush(self):
        self._fail("flush")

    def close(self):
        self._fail("close")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("runs_in", ["training", "thread"])
@pytest.mark.parametrize("method", ["resolved", "open", "write", "flush", "close"])
@pytest.mark.parametrize("error", [OSError, SystemExit])
def test_a_sink_that_fails_warns_once_and_stops_nothing(method, runs_in, error):
    expected, untouched = train((), path="plain")
    with pytest.warns(CockpitWarning, match="Failing failed with .*no luck") as caught:
        log, state = train([Failing(method, runs_in, error), (reports := []).append])
    assert len(caught) == 1 and state == untouched
    assert scalars(reports, "cockpit/alpha") == curve(log, "alpha") == curve(expected, "alpha")


@pytest.mark.slow
@pytest.mark.parametrize(("method", "cause"), [("write", "no luck"), ("die", "end of its process")])
def test_a_process_that_fails_or_dies(method, cause):
    with pytest.warns(CockpitWarning, match=cause):
        _, state = train(Failing(method, "process"))
    assert state == train(())[1]


def test_a_sink_is_tried_again_after_a_failure():
    def flaky(report):
        if report.step == 2:
            raise ConnectionError("gone")
        reports.append(report)

    reports = []
    with pytest.warns(CockpitWarning, match="flaky failed with ConnectionError: gone"):
        train(flaky)
    assert list(scalars(reports, "cockpit/norm_test")) == [0, 4, 6]


def test_a_sink_that_draws_random_numbers_takes_none_from_training():
    assert train(lambda _: (random.random(), np.random.rand(), torch.rand(1)))[1] == train(())[1]


def test_a_sink_that_hangs_holds_up_neither_training_nor_the_end(monkeypatch):
    class Stuck(Sink):
        runs_in = "thread"

        def write(self, report):
            released.wait()

    released = threading.Event()
    monkeypatch.setattr(dispatch, "PATIENCE", 0.0)
    try:
        with pytest.warns(CockpitWarning, match="Stuck had not taken everything"):
            log, _ = train(Stuck())
    finally:
        released.set()
    assert sorted(log.steps) == [0, 2, 4, 6]


def test_a_slow_sink_gets_its_share_of_the_time_and_the_rest_at_the_end(monkeypatch):
    class Clock:
        now = 0.0

        @classmethod
        def monotonic(cls):
            return cls.now

    def slow(report):
        Clock.now += 1
        reports.append(report)

    reports, counts = [], []
    monkeypatch.setattr(dispatch, "time", Clock)
    log, _ = train(slow, after_step=lambda _: counts.append(len(reports)))
    assert counts == [1] * 8
    assert scalars(reports, "cockpit/alpha") == curve(log, "alpha")


def test_a_panel_that_cannot_be_drawn_costs_only_the_picture(monkeypatch):
    class Gallery(Sink):
        takes_panel = True

        def write(self, report):
            reports.append(report)

    reports = []
    monkeypatch.setattr(dispatch, "_draw_panel", lambda log: 1 / 0)
    with pytest.warns(CockpitWarning, match="gets no panel: ZeroDivisionError"):
        train(Gallery())
    assert len(scalars(reports, "cockpit/alpha")) == 4


def test_a_logger_gets_scalars_and_is_not_finalised():
    class Logger:
        def log_metrics(self, metrics, step):
            rows.setdefault(step, {}).update(metrics)

        def finalize(self, status):
            warnings.warn("finalised", CockpitWarning, stacklevel=1)

    rows = {}
    log, _ = train(Logger())
    assert rows[4]["cockpit/alpha"] == log.steps[4]["alpha"]


@pytest.mark.parametrize(
    "wrong", ["runs/board", Path("runs"), 3, {"wandb": True}, io.StringIO(), int]
)
def test_a_wrong_choice_raises_before_the_log_is_made(wrong):
    with pytest.raises((TypeError, ValueError), match="tensorboard"):
        train(wrong)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "mlflow"])
def test_a_missing_library_names_its_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=f"pip install .*'{name}"):
        Sinks(name)


def test_no_library_is_imported_before_it_is_needed():
    code = "import sys, cockpit.sinks, cockpit.integrations; print(*sys.modules)"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, check=True)
    heavy = {"torch", "tensorboard", "wandb", "mlflow", "lightning", "transformers", "matplotlib"}
    assert heavy.isdisjoint(done.stdout.decode().split())


def test_postponed_work_is_told_at_the_end_if_no_value_followed():
    note = {"skipped": "too dear", "postponed": True}
    reports = reports_of(
        {"step": 3, "notes": {"max_ev": note, "cabs": note}}, {"step": 8, "values": {"cabs": 2}}
    )
    assert [r.texts for r in reports] == [{}, {"cockpit/notes": "max_ev: skipped: too dear"}]


def test_the_ends_of_an_interval_are_curves():
    notes = {"noise_scale": {"interval": [203.0, math.inf]}}
    (report,) = reports_of({"step": 0, "values": {"noise_scale": math.inf}, "notes": notes})
    ends = {"cockpit/noise_scale_low": 203, "cockpit/noise_scale_high": math.inf}
    assert report.scalars == {"cockpit/noise_scale": math.inf, **ends}
