"""Measure text in points, and shorten it to the room there is."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from cockpit.display.style import TICK_SIZE, font_families
from cockpit.instruments.labels import plain
from cockpit.instruments.palette import ALARM, GREY, INK


@dataclass(frozen=True)
class Font:
    size: float
    color: str = INK
    weight: Literal["normal", "bold"] = "normal"

    @property
    def properties(self) -> FontProperties:
        return FontProperties(family=font_families(), size=self.size, weight=self.weight)

    def width(self, text: str) -> float:
        return _width(text, self)

    def shorten(self, text: str, room: float, *, middle: bool = False) -> str:
        """`text` with an ellipsis for what does not fit. Names keep both of their ends."""
        text = plain(text)
        if self.width(text) <= room:
            return text

        def keeping(count: int) -> str:
            tail = (count + 1) // 2 if middle else 0
            return text[: count - tail].rstrip() + "…" + text[len(text) - tail :]

        fitting = bisect_right(range(len(text)), room, key=lambda n: self.width(keeping(n)))
        return keeping(fitting - 1) if fitting else ""

    def wrap(self, text: str, room: float, most_lines: int) -> list[str]:
        lines: list[str] = []
        for word in plain(text).split():
            if lines and (len(lines) == most_lines or self.width(f"{lines[-1]} {word}") <= room):
                lines[-1] += " " + word
            else:
                lines.append(word)
        return [self.shorten(line, room) for line in lines]


RUN_NAME = Font(14, weight="bold")
HEADING = Font(10, weight="bold")
TITLE = Font(10.5, weight="bold")
READOUT = Font(10)
CAPTION = Font(9.5, GREY)
AXIS_LABEL = Font(9, GREY)
LEGEND = Font(8.5)
REMARK = Font(8.5, ALARM)
TICK = Font(TICK_SIZE, GREY)


@lru_cache(maxsize=8192)
def _width(text: str, font: Font) -> float:
    return text_to_path.get_text_width_height_descent(text, font.properties, ismath=False)[0]
