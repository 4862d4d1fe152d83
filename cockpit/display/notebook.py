"""The panel as the output of a notebook cell, updated in place."""

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cockpit.display.figure import PanelFigure

Draw = Callable[[], "list[PanelFigure]"]

# Drawing happens in the kernel, so it waits this many times as long as it took.
_REST = 9


def running_kernel() -> Any:
    """The IPython shell if this process is a notebook's kernel, else None."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    return shell if hasattr(shell, "kernel") else None


class NotebookOutput:
    """One picture per screen and cell. Updates that come too fast wait for the cell's end."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._handles: list[Any] = []
        self._figures: list[PanelFigure] = []
        self._postponed: Draw | None = None
        self._next_draw = 0.0

    def update(self, draw: Draw, at_once: bool) -> "list[PanelFigure]":
        """Show what `draw` returns. Returns the figures, or none if they have to wait."""
        if self._handles and not at_once and time.monotonic() < self._next_draw:
            self._postponed = draw
            return []
        is_first = not self._handles
        self._show(draw)
        if is_first:
            self._shell.events.register("post_run_cell", self.finish)
        return self._figures

    def finish(self, _result: Any = None) -> None:
        """Bring the picture up to date, and leave it to its cell."""
        if not self._handles:
            return
        self._shell.events.unregister("post_run_cell", self.finish)
        try:
            if self._postponed is not None:
                self._show(self._postponed)
        finally:
            self._release_figures()
            self._handles = []

    def _show(self, draw: Draw) -> None:
        from IPython.display import display

        started, self._postponed = time.monotonic(), None
        self._release_figures()
        self._figures = draw()
        for index, figure in enumerate(self._figures):
            picture = {"image/png": figure.encode("png", dpi=110), "text/plain": "<Cockpit panel>"}
            if index < len(self._handles):
                self._handles[index].update(picture, raw=True)
            else:
                self._handles.append(display(picture, raw=True, display_id=True))
            figure.is_on_display = True
        self._next_draw = time.monotonic() + _REST * (time.monotonic() - started)

    def _release_figures(self) -> None:
        for figure in self._figures:
            figure.is_on_display = False
        self._figures = []
