import math
from itertools import combinations

import numpy as np
import pytest

from cockpit import CockpitWarning
from cockpit.comparison import compare
from cockpit.comparison.overlays import spread_of
from cockpit.display.figure import draw_screen
from cockpit.display.style import panel_style
from cockpit.instruments import Band, Line, Points
from tests.comparison.trees import norms, padded, result, save, save_log
from tests.plotting import runs
from tests.plotting.test_layout import EXTREMES, SHARED_LOGS, visible_texts

pytestmark = pytest.mark.filterwarnings("error")


def panels(root, **options):
    return {panel.title: panel for panel in compare(root)[0].screen(**options).panels}


def marks(panel, kind):
    return [mark for mark in panel.charts[0].marks if isinstance(mark, kind) and len(mark.x)]


def assert_clean(screen):
    figure = draw_screen(screen)
    figure.canvas.draw()
    with panel_style():
        boxes = [(text.get_text(), text.get_window_extent()) for text in visible_texts(figure)]
    page = figure.bbox
    assert [t for t, box in boxes if not (page.contains(*box.p0) and page.contains(*box.p1))] == []
    assert [(a, b) for (a, one), (b, other) in combinations(boxes, 2) if one.overlaps(other)] == []
    return [text.strip() for text, _ in boxes]


def test_seeds_are_a_median_in_their_range(tmp_path):
    for seed, level in enumerate((1, 2, 9)):
        save(tmp_path, result(seed=seed), log=norms(level, 2 * level))
    panel = panels(tmp_path)["Gradient norm"]
    (line,), (band,) = marks(panel, Line), marks(panel, Band)
    assert [a.tolist() for a in (line.x, line.y, band.low, band.high)] == [
        *([0, 10], [2, 4], [1, 2], [9, 18])
    ]


def test_seeds_need_not_share_their_steps():
    spread = spread_of([np.array([[0, 4], [0, 4.0]]), np.array([[2, 4, 6], [4, np.nan, 8]])])
    assert np.array(spread).tolist() == [[0, 2, 4, 6], [0, 2, 4, 8], [0, 3, 5, 8], [0, 4, 6, 8]]


def test_a_long_run_is_thinned_and_keeps_its_end():
    spread = spread_of([(np.arange(1e5), np.arange(1e5))])
    assert (len(spread.x), spread.median[-1]) == (500, 99_999)


def test_a_diverged_seed_stands_alone_and_does_not_stretch_the_axis(tmp_path):
    save(tmp_path, result(seed=1), log=norms(3, 2, 1))
    save(tmp_path, padded(result(seed=2), 2), log=norms(3, 1e30, math.nan))
    found = panels(tmp_path)
    (chart,) = found["Gradient norm"].charts
    assert chart.y.limits[1] < 4 and [flag.label for flag in chart.flags] == ["NaN"]
    assert [len(line.x) for line in marks(found["Validation loss"], Line)] == [5, 2]
    assert marks(found["Validation loss"], Band) == []


def test_results_without_logs_have_their_curves_and_say_so(tmp_path):
    for lr in (0.1, 0.5):
        save(tmp_path, result(lr=lr, valid=lr))
    screen = compare(tmp_path)[0].screen()
    assert [panel.title for panel in screen.panels] == [
        *("Training loss", "Validation loss", "Validation accuracy", "Test accuracy"),
        "Final validation accuracy",
    ]
    (line,) = marks(screen.panels[-1], Line)
    assert line.x.tolist() == line.y.tolist() == [0.1, 0.5]
    assert "no Cockpit logs" in screen.footnotes[0]


def test_a_log_meets_results_on_the_epoch_axis(tmp_path):
    save(tmp_path, result())
    metrics = {70 * n: {"epoch_count": n, "valid_loss": 2.0 - n} for n in range(2)}
    save_log(tmp_path / "mine.json", norms(1), metrics)
    found = panels(tmp_path)
    assert sorted(line.x[-1] for line in marks(found["Validation loss"], Line)) == [1, 4]
    assert found["Gradient norm"].remarks == ("no data for SGD lr=0.1",)


def test_discard_cuts_the_epochs_too(tmp_path):
    save(tmp_path, result(), log=norms(5, 4, 3, 2, 1))
    found = panels(tmp_path, discard=20)
    assert [marks(found[t], Line)[0].x[0] for t in ("Gradient norm", "Training loss")] == [20, 2]


def test_estimates_and_skips_are_never_lost(tmp_path):
    notes = {0: {"trace": {"method": ["estimate"]}, "max_ev": {"skipped": "no closure"}}}
    save_log(tmp_path / "a.json", {0: {"trace": [1, 2]}}, notes=notes)
    found = panels(tmp_path)
    assert found["Hessian trace"].remarks == ("estimate",)
    assert found["Top eigenvalue"].message == "Skipped: no closure"


def test_histograms_with_other_bins_and_counts_are_comparable(tmp_path):
    save_log(tmp_path / "a_seed1.json", {0: {"hist_1d": [10, 30], "edges": [-1, 0, 1]}})
    save_log(
        tmp_path / "a_seed2.json", {0: {"hist_1d": [1, 0, 2, 1], "edges": [-1, -0.5, 0, 0.5, 1]}}
    )
    panel = panels(tmp_path)["Gradient elements"]
    assert marks(panel, Line)[0].y.tolist() == [0.25, 0.25, 0.75, 0.75]
    assert marks(panel, Band) == []


def test_alpha_has_a_dot_on_its_median(tmp_path):
    save_log(tmp_path / "a.json", {n: {"alpha": a} for n, a in enumerate((-1, 0.25, math.nan, 9))})
    assert [dot.x.tolist() for dot in marks(panels(tmp_path)["Alpha"], Points)] == [
        [-1, 0.25, 1.455],
        [0.25],
    ]


def test_a_damaged_log_leaves_its_result(tmp_path):
    file = save(tmp_path, result(), log=norms(1))
    next(file.parent.glob("cockpit/*.json")).write_text("damaged")
    with pytest.warns(CockpitWarning, match="__log.json"):
        assert "Training loss" in panels(tmp_path)


def test_more_settings_than_styles_are_named_below(tmp_path):
    for lr in range(1, 15):
        save(tmp_path, result(lr=lr))
    screen = compare(tmp_path)[0].screen()
    assert len({(key.color, key.dash) for key in screen.legend}) == len(screen.legend) == 12
    assert any(note.endswith("(2): SGD lr=13; SGD lr=14") for note in assert_clean(screen))


def test_no_built_in_label_is_shortened_and_names_stay_text(tmp_path):
    log = runs.full_run()
    for name in ("$\\frac{1}{$", "слой\n<b>"):
        save(tmp_path, result(name), log=log.steps)
    texts = assert_clean(compare(tmp_path)[0].screen())
    assert {"$\\frac{1}{$ lr=0.1", "слой <b> lr=0.1", "Top eigenvalue"} <= set(texts)
    assert [text for text in texts if "…" in text] == []


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "make",
    [
        runs.log_of,
        runs.diverging_run,
        lambda: runs.everywhere(lambda index: EXTREMES[index % len(EXTREMES)]),
        lambda: runs.everywhere(lambda _: 0.0),
        pytest.param(lambda: runs.everywhere(lambda _: math.nan), marks=pytest.mark.slow),
        pytest.param(lambda: runs.everywhere(lambda i: -(3.0**i)), marks=pytest.mark.slow),
        pytest.param(lambda: runs.full_run(1), marks=pytest.mark.slow),
    ],
)
def test_odd_logs_are_drawn(tmp_path, make):
    log = make()
    save_log(tmp_path / ("very_long_" * 20 + ".json"), log.steps, log.metrics)
    assert "Comparison" in assert_clean(compare(tmp_path)[0].screen(show_log_iter=True))


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_LOGS.is_dir(), reason="needs the logs of earlier Cockpits")
def test_logs_of_earlier_cockpits():
    assert "2020_mnist_logreg" in assert_clean(compare(SHARED_LOGS)[0].screen())


def test_the_table_names_the_step_of_an_old_value(tmp_path):
    losses = {step: {"mini_batch_loss": 1.0} for step in (0, 50, 100)}
    for name, step in (("early", 50), ("late", 100)):
        save_log(tmp_path / f"{name}.json", losses, {step: {"valid_loss": 0.5}})
    text = str(compare(tmp_path)[0])
    assert [line for line in text.splitlines() if "as of" in line] == [
        "early: valid loss as of step 50."
    ]


def test_a_noise_scale_of_bounds_alone_is_drawn(tmp_path):
    values, notes = {3: {"noise_scale": math.inf}}, {3: {"noise_scale": runs.bounded(203.0)}}
    save_log(tmp_path / "a.json", values, notes=notes)
    shown = panels(tmp_path)["Noise scale"]
    assert [(list(p.y), p.label) for p in marks(shown, Points)] == [([203], "at least")]
    assert shown.remarks == ("estimate",)
