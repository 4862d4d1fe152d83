"""The live window, on an X server that the tests start."""

import os
import signal
import subprocess
import sys
import threading
import time

import matplotlib
import numpy as np
import pytest
from PIL import ImageGrab

from cockpit import CockpitPlotter, Log
from cockpit.display.page import page_size
from cockpit.instruments import Chart, Instrument, Readings, prepare_screen
from tests.plotting.runs import full_run, series_log


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the window never got there"
        time.sleep(0.05)


@pytest.fixture
def display(virtual_display, headless, monkeypatch):
    monkeypatch.setenv("DISPLAY", virtual_display)
    monkeypatch.setenv("MPLBACKEND", "tkagg")
    monkeypatch.setitem(matplotlib.rcParams, "backend", "tkagg")
    return virtual_display


def test_the_window_follows_a_log_in_memory_with_a_local_instrument(display, caplog):
    seen = []

    class Local(Instrument):
        def prepare(self, run):
            seen.append(run.steps[-1])
            return Chart(run.series("max_ev").marks("#ff00ff"), run.step_axis)

    def is_on_screen():
        return (np.asarray(ImageGrab.grab(xdisplay=display)) == (255, 0, 255)).all(axis=2).any()

    log = series_log("max_ev", [1.0, 2.0])
    plotter = CockpitPlotter(log, instruments=[Local])
    assert plotter.plot() is None
    wait_until(is_on_screen)
    for step in range(2, 500):
        log.add({"step": step, "values": {"max_ev": 3.0}})
        plotter.plot()
    wait_until(lambda: seen[-1] == 499)
    assert len(seen) < 10
    viewer = plotter._window.process
    plotter.close()
    assert viewer.poll() is not None
    assert caplog.messages == []


def test_the_page_follows_the_window_and_never_resizes_it(display):
    script = """
from cockpit import Log
from cockpit.display.viewer import ScreenWindow
from cockpit.instruments import Readings, prepare_screen
window = ScreenWindow(prepare_screen("primary", Readings(Log())))
canvas = window.figure.canvas
canvas.start_event_loop(0.2)
canvas.manager.resize(700, 500)
while round(window.figure.bbox.height) != 500:
    canvas.start_event_loop(0.05)
window.refresh()
widget = canvas.get_tk_widget()
print(widget["height"], round(window.figure.bbox.height), *window.figure.get_size_inches())
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    requested, drawn, *inches = map(float, result.stdout.split())
    assert requested == drawn == 500
    designed = page_size(prepare_screen("primary", Readings(Log())))
    assert min(np.divide(inches, designed)) == pytest.approx(1, abs=1e-3)


def test_a_frozen_or_killed_window_never_holds_up_the_caller(display, caplog):
    plotter = CockpitPlotter(full_run(300))
    plotter.plot()
    window = plotter._window
    wait_until(lambda: window.frames_shown)
    window.process.send_signal(signal.SIGSTOP)
    for _ in range(1000):
        plotter.plot()
    window.process.kill()
    wait_until(lambda: caplog.messages)
    plotter.plot()
    assert plotter._window is window
    assert len(caplog.messages) == 1
    plotter.close()


def test_block_returns_when_the_window_is_gone(display):
    plotter = CockpitPlotter(series_log("max_ev", [1.0]))
    caller = threading.Thread(target=plotter.plot, kwargs={"block": True}, daemon=True)
    caller.start()
    wait_until(lambda: plotter._window and plotter._window.frames_shown)
    assert caller.is_alive()
    plotter._window.process.terminate()
    wait_until(lambda: not caller.is_alive())


def test_an_unguarded_script_runs_once_and_takes_its_window_along(display, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""
import time
from cockpit import CockpitPlotter, Log
plotter = CockpitPlotter(Log())
plotter.plot()
print(plotter._window.process.pid)
while plotter._window.is_open and not plotter._window.frames_shown:
    time.sleep(0.05)
""")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    with pytest.raises(ProcessLookupError):
        os.kill(int(result.stdout), 0)


def test_a_viewer_that_cannot_start_gives_one_notice(display, monkeypatch, caplog):
    monkeypatch.setattr(sys, "path", [os.devnull])
    plotter = CockpitPlotter(series_log("max_ev", [1.0]))
    for _ in range(2):
        plotter.plot(block=True)
    (notice,) = caplog.messages
    assert "shows no window: ModuleNotFoundError" in notice


def test_a_back_end_for_files_means_no_window(display, monkeypatch, caplog):
    monkeypatch.setitem(matplotlib.rcParams, "backend", "agg")
    plotter = CockpitPlotter(series_log("max_ev", [1.0]))
    plotter.plot()
    assert plotter._window is None
    assert "back end is agg" in caplog.text
