"""Whatever a log holds, the page draws, and its texts keep clear of each other and of its edge."""

from itertools import combinations
from pathlib import Path

import pytest

from cockpit.display.figure import draw_screen
from cockpit.display.style import panel_style
from cockpit.instruments import Readings, prepare_screen
from cockpit.log import Log, read_log
from tests.plotting import runs
from tests.plotting.runs import INF, NAN, everywhere, full_run, log_of

SHARED_LOGS = Path(__file__).parents[3] / "shared" / "logs"
EXTREMES = [1e308, -1e308, 5e-324, 0.0, -1.0, NAN, INF, -INF, 1e99, 1e-99]

RUNS = {
    "full": full_run,
    "150 tensors": lambda: full_run(30, tensors=150, layers=40),
    "one step": lambda: full_run(1),
    "empty": Log,
    "metrics only": lambda: log_of(metrics=full_run(13).metrics),
    "diverging": runs.diverging_run,
    "extremes": lambda: everywhere(lambda index: EXTREMES[index % len(EXTREMES)]),
    "all NaN": lambda: everywhere(lambda _: NAN),
    "all zero": lambda: everywhere(lambda _: 0.0),
    "misshapen": runs.misshapen_run,
    "awkward names": runs.awkward_names_run,
    "awkward findings": runs.awkward_findings_run,
}
SLOW_RUNS = {
    "troubled": runs.troubled_run,
    "findings only": lambda: runs.with_history(Log(), [(3, "non_finite", "error")], [5]),
    "negative": lambda: everywhere(lambda index: -(3.0**index)),
    "huge": lambda: everywhere(lambda index: 1e100 - 1e97 * index),
    "tiny": lambda: everywhere(lambda index: 1e-320 * index),
    "almost constant": lambda: everywhere(lambda index: 1.2345e-7 * (1 + 1e-4 * index)),
    "late steps": lambda: log_of({10**9 + s: row for s, row in full_run(3).steps.items()}),
}


def visible_texts(figure):
    texts = list(figure.texts)
    for axes in figure.axes:
        texts += [*axes.get_xticklabels(), *axes.get_yticklabels()]
    return [text for text in texts if text.get_text()]


def assert_clean(log, name, **options):
    screen = prepare_screen(name, Readings(log, **options))
    assert [panel.message for panel in screen.panels if panel.message.startswith("Failed")] == []
    figure = draw_screen(screen)
    figure.canvas.draw()
    with panel_style():
        boxes = [(text.get_text(), text.get_window_extent()) for text in visible_texts(figure)]
    page = figure.bbox
    assert [t for t, box in boxes if not (page.contains(*box.p0) and page.contains(*box.p1))] == []
    assert [(a, b) for (a, one), (b, other) in combinations(boxes, 2) if one.overlaps(other)] == []
    assert [t for t, box in boxes if any(box.overlaps(axes.bbox) for axes in figure.axes)] == []
    return [text for text, _ in boxes]


pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("screen", ["primary", "secondary"])
@pytest.mark.parametrize(
    "run", [*RUNS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_RUNS)]
)
def test_made_up_runs(run, screen):
    assert_clean((RUNS | SLOW_RUNS)[run](), screen)


@pytest.mark.slow
@pytest.mark.parametrize("screen", ["primary", "secondary"])
@pytest.mark.parametrize("run", RUNS | SLOW_RUNS)
def test_made_up_runs_on_logarithmic_steps(run, screen):
    assert_clean((RUNS | SLOW_RUNS)[run](), screen, log_steps=True)


@pytest.mark.parametrize("screen", ["primary", "secondary"])
def test_no_built_in_label_is_shortened(screen):
    texts = assert_clean(full_run(), screen, log_steps=True)
    assert [text for text in texts if "…" in text[1:]] == []


@pytest.mark.parametrize("path", sorted(SHARED_LOGS.glob("*.json.gz")), ids=lambda path: path.name)
def test_logs_of_earlier_cockpits(path):
    log = read_log(path)
    assert path.name.removesuffix(".json.gz") in assert_clean(log, "primary")
    assert_clean(log, "secondary")


def test_names_stay_text():
    figure = draw_screen(prepare_screen("secondary", Readings(runs.awkward_names_run())))
    assert {"$\\frac{1}{$", "слой.вес", "层.权重"} <= {text.get_text() for text in figure.texts}
    assert "$\\frac{1}{$" in figure.encode("svg").decode()
    assert figure.encode("pdf").startswith(b"%PDF")
