"""A figure addressed in points from its top left corner, as a typesetter would."""

from dataclasses import dataclass, replace
from typing import Literal

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.transforms import Affine2D

from cockpit.display.style import Font


@dataclass(frozen=True)
class Box:
    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    def inset(self, left: float = 0, top: float = 0, right: float = 0, bottom: float = 0) -> "Box":
        return Box(self.left + left, self.top + top, self.right - right, self.bottom - bottom)


class Sheet:
    def __init__(self, figure: Figure) -> None:
        self.figure = figure
        width, height = figure.get_size_inches() * 72
        self.box = Box(0, 0, width, height)
        self._to_fractions = Affine2D().scale(1 / width, -1 / height).translate(0, 1)
        self.transform = self._to_fractions + figure.transFigure

    def write(
        self,
        text: str,
        x: float,
        baseline: float,
        font: Font,
        align: Literal["left", "center", "right"] = "left",
        upright: bool = False,
    ) -> None:
        if text:
            self.figure.text(
                x,
                baseline,
                text,
                transform=self.transform,
                fontproperties=font.properties,
                color=font.color,
                horizontalalignment=align,
                rotation=90 if upright else 0,
                rotation_mode="anchor",
            )

    def fill(self, box: Box, color: str, opacity: float = 1.0) -> None:
        patch = Rectangle((box.left, box.top), box.width, box.height)
        patch.set(facecolor=color, alpha=opacity, linewidth=0)
        self.place(patch)

    def place(self, artist: Artist) -> None:
        """Add an artist whose coordinates are this sheet's."""
        artist.set_transform(self.transform)
        self.figure.add_artist(artist)

    def banner(self, bar: Box, color: str, tint: float, text: str, font: Font) -> None:
        self.fill(bar, color, tint)
        self.fill(replace(bar, right=bar.left + 3), color)
        self.write(font.shorten(text, bar.width - 14), bar.left + 10, bar.top + 13.2, font)

    def axes(self, box: Box, label: str) -> Axes:
        left, bottom = self._to_fractions.transform((box.left, box.bottom))
        size = (box.width / self.box.width, box.height / self.box.height)
        return self.figure.add_axes((left, bottom, *size), label=label)
