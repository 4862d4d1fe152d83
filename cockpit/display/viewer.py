"""The process behind the live window.

It asks for a list of screens by writing one byte, reads them from its parent's pipe, and ends
when its windows are closed or its parent is gone.
"""

import contextlib
import os
import pickle
import queue
import sys
import threading
import time
from typing import Any, BinaryIO, cast

import matplotlib.pyplot as plt

from cockpit import child_process
from cockpit.display.figure import PanelFigure
from cockpit.display.page import page_size
from cockpit.display.window import READY
from cockpit.instruments.charts import Screen

_FIRST_PIXELS = (1400, 900)
_POLL_MS = 50
# After drawing, leave the processor to training and the window to its user for this much longer.
_REST = 2


class ScreenWindow:
    """A window that scales its screen to whatever size it is given."""

    def __init__(self, screen: Screen) -> None:
        self.screen = screen
        self._fitted_page = page_size(screen)
        title, dpi = f"Cockpit: {screen.title} ({screen.name})", _dpi(screen, _FIRST_PIXELS)
        figure = plt.figure(title, self._fitted_page, dpi, FigureClass=PanelFigure)
        self.figure = cast(PanelFigure, figure)
        self.is_open, self.is_stale = True, True
        self._pixels = (0, 0)
        self.figure.canvas.mpl_connect("close_event", self._on_close)
        self.figure.show()

    def take(self, screen: Screen) -> None:
        """Show `screen` at the next refresh, and make room if it has gained or lost a row."""
        self.screen, self.is_stale = screen, True
        page, manager = page_size(screen), self.figure.canvas.manager
        if self.is_open and manager and abs(page[1] - self._fitted_page[1]) > 1:
            self._fitted_page, dpi = page, _dpi(screen, _FIRST_PIXELS)
            ratio = self.figure.canvas.device_pixel_ratio
            manager.resize(round(page[0] * dpi * ratio), round(page[1] * dpi * ratio))
        if self.is_open:
            self.figure.canvas.flush_events()

    def refresh(self) -> None:
        """Redraw after new data or a new size, unless the reader is zooming or panning."""
        canvas = self.figure.canvas
        pixels = (round(self.figure.bbox.width), round(self.figure.bbox.height))
        is_held = bool(canvas.toolbar and canvas.toolbar.mode)
        if not self.is_open or is_held or (pixels == self._pixels and not self.is_stale):
            return
        width, height = page_size(self.screen)
        dpi = _dpi(self.screen, pixels)
        # With its manager in reach, a new resolution would make the figure resize the window.
        manager, canvas.manager = canvas.manager, None
        self.figure.set_dpi(dpi)
        canvas.manager = manager
        inches = (max((pixels[0] + 0.01) / dpi, width), max((pixels[1] + 0.01) / dpi, height))
        self.figure.set_size_inches(inches, forward=False)
        self.figure.show_screen(self.screen)
        canvas.draw()
        self._pixels = (round(self.figure.bbox.width), round(self.figure.bbox.height))
        self.is_stale = False

    def _on_close(self, _: Any) -> None:
        self.is_open = False


def _dpi(screen: Screen, pixels: tuple[int, int]) -> float:
    """The resolution at which the page just fits. Below a limit, fonts can no longer be scaled."""
    width, height = page_size(screen)
    return max(min(pixels[0] / width, pixels[1] / height), 20)


def main() -> None:
    pipe, requests = child_process.connect_to_parent()
    if sys.platform != "win32":
        os.nice(10)
    plt.ioff()
    probe = plt.figure()
    if probe.canvas.required_interactive_framework is None:
        sys.exit("matplotlib found no display, or no toolkit such as tkinter or PyQt")
    plt.close(probe)

    inbox: queue.SimpleQueue[list[Screen]] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(pipe, inbox), daemon=True).start()
    requests.write(READY)
    _serve(inbox, requests)
    # The receiving thread is blocked in a read, and would hold up a regular exit.
    os._exit(0)


def _serve(inbox: "queue.SimpleQueue[list[Screen]]", requests: BinaryIO) -> None:
    windows: dict[str, ScreenWindow] = {}
    ready_at: float | None = None
    while not windows or any(window.is_open for window in windows.values()):
        screens = [] if windows and inbox.empty() else inbox.get()
        for screen in screens:
            if screen.name not in windows:
                windows[screen.name] = ScreenWindow(screen)
            windows[screen.name].take(screen)
        started = time.monotonic()
        for window in windows.values():
            window.refresh()
        now = time.monotonic()
        if screens:
            ready_at = now + _REST * (now - started)
        elif ready_at is not None and now >= ready_at:
            requests.write(READY)
            ready_at = None
        if open_window := next((window for window in windows.values() if window.is_open), None):
            open_window.figure.canvas.start_event_loop(_POLL_MS / 1000)


def _receive(pipe: BinaryIO, inbox: "queue.SimpleQueue[list[Screen]]") -> None:
    with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            inbox.put(pickle.load(pipe))
    os._exit(0)
