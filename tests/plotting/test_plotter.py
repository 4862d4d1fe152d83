"""The plotter's options, its files, and what it leaves alone."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest
from PIL import Image

from cockpit import CockpitPlotter, LogError
from cockpit.log import header
from tests.plotting.runs import full_run, series_log

MANUAL = Path(__file__).parents[2] / "docs" / "plotting.md"


def write_log(path, losses):
    records = [{"step": s, "values": {"mini_batch_loss": loss}} for s, loss in enumerate(losses)]
    path.write_text(json.dumps([header([]), *records]))
    return path


def texts(figure):
    return {text.get_text() for text in figure.texts}


@pytest.fixture
def plotter():
    return CockpitPlotter(series_log("mini_batch_loss", [3.0, 2.0, 1.0]))


def test_pictures_go_beside_the_log(tmp_path):
    write_log(tmp_path / "lr0.1.json", [1.0])
    plotter = CockpitPlotter(tmp_path / "lr0.1", secondary_screen=True)
    figure = plotter.plot(show_plot=False, save_plot=True, savename_append="__end")
    names = sorted(path.name for path in tmp_path.glob("*.png"))
    assert names == ["lr0.1__primary__end.png", "lr0.1__secondary__end.png"]
    assert "Step size" in texts(figure)


def test_a_log_in_memory_saves_to_the_working_folder_or_savedir(plotter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plotter.plot(False, True)
    plotter.plot(False, True, savedir="a/b", save_format="svg")
    assert Path("cockpit__primary.png").exists()
    assert Path("a/b/cockpit__primary.svg").exists()


def test_a_file_is_read_again_only_when_it_has_changed(tmp_path):
    plotter = CockpitPlotter(write_log(tmp_path / "run.json", [4.0]))
    assert plotter._log() is plotter._log()
    write_log(tmp_path / "run.json", [4.0, 0.25])
    assert "mini-batch 0.25" in texts(plotter.plot(show_plot=False))


def test_vector_files_are_small_and_keep_their_text(tmp_path):
    plotter = CockpitPlotter(full_run(600))
    pdf, svg = (plotter.save(tmp_path / "new" / name) for name in ("a.PDF", "a.svg"))
    assert pdf.stat().st_size < 250_000
    assert b"/Type3" not in pdf.read_bytes()
    assert svg.stat().st_size < 500_000
    assert "Top eigenvalue" in ElementTree.parse(svg).getroot().itertext()


def test_the_animation_is_drawn_from_the_log(tmp_path):
    plotter = CockpitPlotter(write_log(tmp_path / "run.json", range(50, 0, -1)))
    path = plotter.build_animation(duration=120, loop=2, frames=3)
    with Image.open(path) as gif:
        assert (gif.n_frames, gif.info["duration"], gif.info["loop"]) == (3, 120, 2)
    assert path == tmp_path / "run__primary.gif"


def test_one_step_makes_an_animation_too(tmp_path):
    path = CockpitPlotter(series_log("cabs", [1.0])).save(tmp_path / "a.gif", screen="secondary")
    with Image.open(path) as gif:
        assert (gif.format, gif.n_frames) == ("GIF", 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: p.save("a.jpeg"), ValueError, "png, pdf, svg, gif"),
        (lambda p: p.save("a"), ValueError, "without a format"),
        (lambda p: p.save("a.png", screen="third"), ValueError, "primary, secondary"),
        (lambda p: p.plot(save_format="gif"), ValueError, "png, pdf, svg"),
        (lambda p: p.plot(discard="10"), TypeError, "first step"),
        (lambda p: p.build_animation(frames=0), ValueError, "frames"),
        (lambda p: p.build_animation("a.mp4"), ValueError, "gif"),
        (lambda p: CockpitPlotter(None), TypeError, "path of a log"),
        (lambda p: CockpitPlotter("run", instruments=[3]), TypeError, "Instrument"),
        (lambda p: CockpitPlotter("missing").plot(), LogError, "no such log"),
    ],
)
def test_wrong_arguments_raise_and_write_nothing(
    plotter, call, error, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        call(plotter)
    assert list(tmp_path.iterdir()) == []


def test_the_users_style_neither_changes_nor_shows(plotter, tmp_path):
    plain = plotter.save(tmp_path / "plain.png").read_bytes()
    style = {"text.usetex": True, "font.size": 30, "savefig.bbox": "tight", "axes.facecolor": "k"}
    with matplotlib.rc_context(style | {"figure.autolayout": True, "figure.facecolor": "k"}):
        before = dict.copy(matplotlib.rcParams)
        assert plotter.save(tmp_path / "styled.png").read_bytes() == plain
        assert dict.copy(matplotlib.rcParams) == before


def test_headless_showing_draws_nothing_and_saving_needs_neither_pyplot_nor_torch(tmp_path):
    script = """
import sys
from cockpit import CockpitPlotter
for _ in range(3):
    assert CockpitPlotter(sys.argv[1]).plot(block=True) is None
assert "matplotlib" not in sys.modules
CockpitPlotter(sys.argv[1]).plot(save_plot=True)
assert not {"torch", "matplotlib.pyplot"} & sys.modules.keys()
"""
    command = [sys.executable, "-c", script, write_log(tmp_path / "run.json", [1.0])]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("shows no window") == 1


def test_the_instruments_of_the_manual_work():
    names = {"CockpitPlotter": lambda _, **options: CockpitPlotter(full_run(), **options)}
    section = MANUAL.read_text(encoding="utf-8").partition("## Your own instruments")[2]
    for code in re.findall(r"```python\n(.*?)```", section, re.DOTALL)[:2]:
        exec(code, names)
        assert names["plotter"].secondary_screen
        assert (
            names["plotter"].instruments[-1].panel(names["plotter"]._readings(False, None)).charts
        )
