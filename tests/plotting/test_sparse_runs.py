"""Runs with few values, old values and postponed work."""

import numpy as np
import pytest

from cockpit.display.figure import draw_screen
from cockpit.display.style import panel_style
from cockpit.instruments import (
    Band,
    Chart,
    Instrument,
    Line,
    Points,
    Readings,
    prepare_frames,
    prepare_screen,
)
from cockpit.instruments.curvature import TRACE
from tests.plotting.runs import INF, POSTPONED, TOO_DEAR, bounded, budgeted_run, log_of, series_log
from tests.plotting.test_instruments import marks, panel
from tests.plotting.test_layout import visible_texts

pytestmark = pytest.mark.filterwarnings("error")


def until(last, values, notes=None):
    log = log_of(values, notes=notes)
    log.add({"step": 0, "vitals": {"loss": [1.0] * (last + 1)}})
    return log


def own(*keys):
    class Own(Instrument):
        def prepare(self, run):
            last = sum(run.column(key)[1][-1] for key in keys)
            return Chart([Points([0], [last])], readout=f"{last}")

    return [Own()]


@pytest.mark.parametrize("name", ["primary", "secondary"])
def test_every_old_readout_names_its_step(name):
    steps = budgeted_run().steps
    log = until(999, {7: steps[3] | steps[60] | {"max_ev": 1.0, "tic_trace": 2.0}})
    log.add({"step": 7, "metrics": {"valid_accuracy": 0.5, "learning_rate": 0.1, "bleu": 3}})
    readouts = {p.title: p.readout for p in prepare_screen(name, Readings(log)).panels if p.readout}
    assert readouts.pop("Loss", "mini-batch 1") == "mini-batch 1"
    assert len(readouts) > 8
    assert all(text.endswith("step 7") and text.count("step") == 1 for text in readouts.values())


def test_a_readout_is_old_by_the_frame_that_shows_it():
    run = Readings(until(999, {500: {"max_ev": 3.0}}))
    frames = prepare_frames("primary", run, [run.until(step) for step in (505, 600)])
    assert [frame.panels[2].readout for frame in frames] == ["3", "3 as of step 500"]


def test_an_own_instrument_is_dated_by_what_it_reads():
    log = until(999, {5: {"a": 1}, 999: {"b": 2}})
    shown = [panel(log, "Own", "secondary", own(*keys)) for keys in ("a", "b", "ab")]
    assert [(p.readout, p.remarks) for p in shown] == [
        ("1 as of step 5", ()),
        ("2", ()),
        ("3", ("a as of step 5",)),
    ]


def test_an_old_part_of_the_circle_is_named():
    log = until(999, {5: {"inner_product_test": 0.1}, 999: {"norm_test": 0.5}})
    assert panel(log, "Gradient tests").remarks == ("inner_product_test as of step 5",)


def test_a_few_alphas_are_points():
    shown = panel(series_log("alpha", [-0.5, 0.25, 1.0]), "Alpha")
    assert not marks(shown, Band)
    assert list(marks(shown, Points)[0].x) == [-0.5, 0.25, 1.0]
    labels = [mark.label for mark in panel(budgeted_run(), "Alpha").legend]
    assert labels == ["all steps", "last 5 values"]


def test_a_few_errors_are_bars():
    log = budgeted_run()
    bars = marks(panel(log, "Hessian trace"), Band)
    steps, traces = log.series("trace")
    assert [list(bar.x) for bar in bars] == [[step] for step in steps]
    assert [bar.high[0] for bar in bars] == pytest.approx(1.1 * np.sum(traces, axis=1))


def test_the_average_reaches_across_no_long_gap():
    values = {step: {"max_ev": 1.0 if step < 30 else 9.0} for step in [*range(30), 900, 950]}
    (average,) = marks(panel(log_of(values), "Top eigenvalue"), Line)
    assert average.y[-2:] == pytest.approx(9)


@pytest.mark.parametrize("count", [1, 30, 700])
def test_an_open_interval_is_a_bound_and_no_alarm(count):
    notes = {step: {"noise_scale": bounded(203.0)} for step in range(1, count + 1)}
    values = {step: {"noise_scale": INF} for step in notes} | {0: {"noise_scale": 20.0}}
    log = log_of(values, notes=notes | {0: {"noise_scale": bounded(9.0, 45.0)}})
    shown = panel(log, "Noise scale", "secondary")
    (chart,) = shown.charts
    assert (shown.readout, chart.flags) == ("at least 203", ())
    assert marks(shown, Band)[-1].high[-1] == chart.y.limits[1] > 203
    assert set(next(m for m in chart.marks if m.label == "at least").y) == {203}
    assert Readings(log).until(0).series("noise_scale").readout == "20 (9 to 45)"


def test_postponed_work_shows_only_while_no_value_follows():
    log = budgeted_run()
    assert panel(log, "Top eigenvalue").message == f"Skipped: {TOO_DEAR}"
    assert panel(log, "Hessian trace").remarks == ("estimate",)
    assert panel(log, "TIC").remarks == (f"postponed: {TOO_DEAR}",)


def test_a_frame_before_the_first_value_does_not_ask_to_track_it():
    run = Readings(budgeted_run())
    assert TRACE.panel(run.until(40)).message == "First measured at step 60."
    first, _ = prepare_frames("primary", run, [run.until(0), run])
    assert first.panels[2].message == f"Skipped: {TOO_DEAR}"


@pytest.mark.parametrize(
    ("name", "key", "has_value"),
    [("primary", "max_ev", False), ("primary", "max_ev", True), ("secondary", "cabs", False)],
)
def test_a_long_reason_is_drawn_whole(name, key, has_value):
    log = until(99, {0: {key: 1.0}} if has_value else {}, {99: {key: POSTPONED}})
    with panel_style():
        figure = draw_screen(prepare_screen(name, Readings(log)))
        assert TOO_DEAR in " ".join(text.get_text() for text in visible_texts(figure))
