"""What the instruments prepare, before anything is drawn."""

import pickle

import numpy as np
import pytest

from cockpit.instruments import (
    Axis,
    Band,
    Bars,
    Chart,
    Heatmap,
    Instrument,
    Line,
    Points,
    Readings,
    SeriesInstrument,
    prepare_frames,
    prepare_screen,
)
from cockpit.text import typeset
from tests.plotting.runs import INF, NAN, described, full_run, log_of, series_log, tensor_names


def panel(log, title, screen="primary", own=(), **options):
    panels = prepare_screen(screen, Readings(log, **options), own).panels
    return next(panel for panel in panels if panel.title == title)


def marks(panel, kind):
    return [mark for chart in panel.charts for mark in chart.marks if isinstance(mark, kind)]


def test_a_full_run_fills_every_instrument():
    run = Readings(full_run())
    primary, secondary = (prepare_screen(name, run) for name in ("primary", "secondary"))
    assert (len(primary.panels), len(secondary.panels)) == (12, 14)
    assert all(panel.charts for panel in primary.panels + secondary.panels)
    assert pickle.loads(pickle.dumps(primary)).panels[0].readout == primary.panels[0].readout


def test_a_noise_scale_without_signal_does_not_pull_the_trend_down():
    gauge = panel(
        series_log("noise_scale", [500.0, 500.0, -900.0] * 20), "Noise scale", "secondary"
    )
    assert marks(gauge, Line)[0].y == pytest.approx(500)
    assert gauge.readout == "too large to tell"


def test_totals_hold_while_lists_change_their_length():
    lists = {0: [3.0, 4.0], 1: [1.0, 2.0, 2.0], 2: [3e200, 4e200]}
    log = log_of({step: {"grad_norm": v, "trace": v} for step, v in lists.items()})
    norm, trace = panel(log, "Gradient norm"), panel(log, "Hessian trace")
    assert marks(norm, Line)[0].y[:2] == pytest.approx([5, 3])
    assert marks(trace, Line)[0].y[:2] == pytest.approx([7, 5])
    assert norm.readout == "5×10²⁰⁰"


def test_a_tensor_keeps_its_line_when_others_join():
    log = log_of({0: {"grad_norm": [1.0, 2.0]}, 5: {"grad_norm": [7.0, 3.0, 4.0]}}, names="bc")
    log.add({"step": 5, "parameters": described("abc")})
    lines = marks(panel(log, "Gradient norm", "secondary"), Line)
    assert {line.label: list(line.y) for line in lines} == {"a": [7], "b": [1, 3], "c": [2, 4]}


def test_many_tensors_become_a_heat_map_that_keeps_spikes():
    log = log_of({step: {"grad_norm": [1.0] * 150} for step in range(900)}, names=tensor_names(150))
    log.steps[333]["grad_norm"][70], log.steps[555]["grad_norm"][9] = 1e4, NAN
    shown = panel(log, "Gradient norm", "secondary")
    (heatmap,) = marks(shown, Heatmap)
    assert heatmap.values.shape == (160, 150)
    assert (heatmap.values[:, 70].max(), heatmap.values[:, 9].max()) == (1e4, INF)
    assert shown.charts[0].y.names[70] == "…17.mlp.weight"


def test_an_instrument_without_data_says_why():
    log = log_of({0: {"alpha": 0.1}}, notes={0: {"max_ev": {"skipped": "pass a closure"}}})
    assert panel(log, "Top eigenvalue").message == "Skipped: pass a closure"
    assert panel(log, "Hessian trace").message == "No data. Track HessTrace."
    assert panel(log, "Alpha", discard=5).message == "No data from step 5 on. Track Alpha."
    assert "Expected one number" in panel(series_log("max_ev", ["a"]), "Top eigenvalue").message


def test_inexact_values_are_marked_with_their_error():
    notes = {
        0: {"trace": {"method": ["ggn"]}},
        1: {"trace": {"method": ["ggn", "estimate"], "stderr": 0.5}},
        2: {"trace": {"skipped": "out of memory"}},
    }
    log = log_of({0: {"trace": [4.0]}, 1: {"trace": [6.0]}}, notes=notes)
    trace = panel(log, "Hessian trace")
    assert trace.readout == "6 ± 0.5"
    assert trace.remarks == ("ggn", "estimate (some steps)", "skipped at 1 step: out of memory")
    assert all(points.hollow for points in marks(trace, Points))
    (error,) = marks(trace, Band)
    assert (list(error.low), list(error.high)) == ([5.5], [6.5])


def test_tic_falls_back_on_the_trace():
    assert panel(log_of({0: {"tic_diag": 2.0, "tic_trace": 3.0}}), "TIC").readout == "2"
    log = log_of({0: {"tic_trace": 3.0}}, notes={0: {"tic_diag": {"skipped": "no diagonal"}}})
    tic = panel(log, "TIC")
    assert (tic.readout, tic.charts[0].y.label, tic.remarks) == ("3", "TIC (trace)", ())


def test_values_that_an_axis_cannot_hold_are_flagged():
    values = [*np.logspace(0, 4, 40), NAN, INF, 0.0, -1.0]
    (chart,) = panel(series_log("max_ev", values), "Top eigenvalue").charts
    assert chart.y.scale == "log"
    assert {f.label: list(f.x) for f in chart.flags} == {"NaN": [40], "+∞": [41], "≤ 0": [42, 43]}


@pytest.mark.parametrize("log_steps", [False, True])
@pytest.mark.parametrize(("key", "title"), [("max_ev", "Top eigenvalue"), ("valid_loss", "Loss")])
def test_thinning_keeps_spikes(key, title, log_steps):
    values = np.ones(20_000)
    values[[7_001, 13_003, 13_004]] = 50.0, 0.02, NAN
    shown = panel(series_log(key, values.tolist()), title, log_steps=log_steps)
    drawn = [line.y for line in marks(shown, Line)]
    drawn = np.concatenate(
        drawn + [e for band in marks(shown, Band) for e in (band.low, band.high)]
    )
    assert drawn.size < 1_500
    assert (np.nanmin(drawn), np.nanmax(drawn)) == (0.02, 50)
    assert [list(flag.x) for flag in shown.charts[0].flags] == [[13_004]]


def test_the_average_does_not_foretell_a_divergence():
    shown = panel(series_log("max_ev", [1.0] * 90 + [1e9] * 10), "Top eigenvalue")
    (average,) = marks(shown, Line)
    assert average.y[average.x < 90] == pytest.approx(1)


def test_alpha_sets_the_last_tenth_apart():
    shown = panel(series_log("alpha", [-0.8] * 89 + [0.6] * 11 + [NAN]), "Alpha")
    assert [band.x[band.high.argmax()] for band in marks(shown, Band)] == pytest.approx([-0.8, 0.6])
    assert shown.remarks == ("1 value not finite",)


def test_a_histogram_takes_the_edges_of_its_own_step():
    log = log_of(
        {step: {"hist_1d": [1, 2], "edges": [-r, 0, r]} for step, r in enumerate([1, 5, NAN])}
    )
    shown = panel(log, "Gradient elements")
    assert list(marks(shown, Bars)[0].edges) == [-5, 0, 5]
    assert (shown.readout, len(shown.remarks)) == ("step 1", 1)


def test_each_parameter_group_has_its_learning_rate():
    log = log_of(metrics={0: {"learning_rate": 0.1, "learning_rate_1": 0.01}})
    lines = marks(panel(log, "Learning rate"), Line)
    assert {line.label: line.y[0] for line in lines} == {"group 0": 0.1, "group 1": 0.01}
    assert not prepare_screen("secondary", Readings(log)).panels


def test_the_secondary_screen_holds_only_what_was_tracked():
    values = {0: {"cabs": 8.0, "time": 1e9, "mine": [1.0, 2.0]}}
    notes = {0: {"stability": {"skipped": "unknown optimizer"}, "theirs": {"skipped": "no labels"}}}
    log = log_of(values, {0: {"bleu": 0.3, "phase": "warm-up"}}, notes)
    screen = prepare_screen("secondary", Readings(log))
    assert [panel.title for panel in screen.panels] == ["bleu", "mine", "CABS"]
    assert screen.footnotes[0] == "Stability was skipped: unknown optimizer"
    assert screen.footnotes[1] == "theirs was skipped: no labels"
    assert "MeanGSNR" in screen.footnotes[2]


def test_two_parameters_give_a_path_through_their_plane():
    log = series_log("params", [[[1.0], [[2.0]]], [[3.0], [[5.0]]]])
    path = marks(panel(log, "Parameters", "secondary"), Line)[0]
    assert (list(path.x), list(path.y)) == ([1, 3], [2, 5])


def test_top_samples_go_by_their_ids():
    top = {"rows": [4, 2], "norms": [2.0, 6.0], "median_norm": 2.0, "ids": ["cat", "dog"]}
    shown = panel(series_log("top_samples", [top]), "Most influential samples", "secondary")
    assert shown.charts[0].y.names == ("dog", "cat")
    assert [bar.x[1] for bar in marks(shown, Band)] == [3, 1]


def test_discard_leaves_out_the_early_steps():
    shown = panel(series_log("max_ev", [1e6, 2.0, 3.0]), "Top eigenvalue", discard=1)
    assert list(marks(shown, Line)[0].x) == [1, 2]
    assert shown.charts[0].y.limits[1] < 4


@pytest.mark.parametrize("name", ["primary", "secondary"])
def test_frames_share_their_axes_and_show_no_future(name):
    run = Readings(full_run(30))
    frames = prepare_frames(name, run, [run.until(step) for step in (0, 100, 290)])
    axes = [[(c.x, c.y, c.color) for p in frame.panels for c in p.charts] for frame in frames]
    assert axes[0] == axes[1] == axes[2]
    assert marks(frames[1].panels[2], Line)[0].x.max() == 100


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda run: 1 / 0, "ZeroDivisionError"),
        (lambda run: None, "must return a Chart"),
        (lambda run: Chart([Line([1, 2], [1])]), "vectors of one length"),
        (lambda run: Chart([Line([1], [1], color="reddish")]), "#rrggbb"),
        (lambda run: Chart([], y=Axis(scale="log", limits=(0, 1))), "cannot run from 0 to 1"),
    ],
)
def test_a_faulty_instrument_reports_in_its_own_place(prepare, cause):
    faulty = type("Faulty", (Instrument,), {"prepare": staticmethod(prepare)})
    own = [faulty(), SeriesInstrument("x", reduce=np.max)]
    broken, sound = prepare_screen("secondary", Readings(series_log("x", [[1, 7]])), own).panels
    assert cause in broken.message
    assert sound.readout == "7"


@pytest.mark.parametrize(
    ("value", "text"),
    [(0, "0"), (-0.01234, "−0.0123"), (999.9, "1,000"), (1e-6, "10⁻⁶"), (2.5e7, "2.5×10⁷")],
)
def test_numbers_read_well(value, text):
    assert typeset(value) == text


def test_few_digits_do_not_bring_an_exponent():
    assert typeset(803, digits=2) == "803"
