"""A screen as a matplotlib figure that pyplot knows nothing of, and as a file."""

from io import BytesIO
from pathlib import Path
from typing import Any

from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from cockpit.display.page import draw_page, page_size
from cockpit.display.style import panel_style
from cockpit.instruments.charts import Screen
from cockpit.log.paths import write_file

# Without a date, the same log gives the same file.
_METADATA: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


class PanelFigure(Figure):
    """A figure that keeps the panel's style whenever it is drawn, whatever the rcParams say.

    Attributes:
        is_on_display: Whether a notebook cell shows it already.
    """

    is_on_display = False

    def draw(self, renderer: RendererBase) -> None:
        with panel_style():
            super().draw(renderer)

    def show_screen(self, screen: Screen) -> None:
        with panel_style():
            self.clear()
            self.set_facecolor("white")
            draw_page(self, screen)

    def encode(self, file_format: str, dpi: float = 150) -> bytes:
        buffer = BytesIO()
        with panel_style():
            self.savefig(buffer, format=file_format, dpi=dpi, metadata=_METADATA.get(file_format))
        return buffer.getvalue()

    def save(self, path: Path) -> Path:
        """In the format that the suffix names, making the folder if need be."""
        return write_file(path, self.encode(path.suffix.lower().removeprefix(".")))

    def _ipython_display_(self, **_: Any) -> None:
        """As the last expression of a cell, do not repeat the picture that the cell has shown."""
        from IPython.display import display

        if not self.is_on_display:
            display({"image/png": self.encode("png", dpi=110)}, raw=True)


def draw_screen(screen: Screen, dpi: float = 100) -> PanelFigure:
    with panel_style():
        figure = PanelFigure(figsize=page_size(screen), dpi=dpi)
    FigureCanvasAgg(figure)
    figure.show_screen(screen)
    return figure
