"""Measure text in points, and shorten it to the room there is."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from cockpit.display.style import TICK_SIZE, font_families
from cockpit.instruments.palette import ALARM, GREY, INK
from cockpit.text import one_line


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

    def shorten(self, text: str, room: float) -> str:
        """`text` with an ellipsis for the end that does not fit."""
        return self._elided(one_line(text), room, tail_share=0)

    def shorten_name(self, name: str, room: float) -> str:
        """Abbreviate the parts of a dotted name, so its indices survive; else drop its middle."""
        name = one_line(name)
        if name.count(".") > 1 and " " not in name:
            for letters in (8, 6, 4, 3):
                if self.width(name) > room:
                    name = re.sub(rf"([a-zA-Z]{{{letters}}})[a-zA-Z]+(?=.*\.)", r"\1", name)
        return self._elided(name, room, tail_share=0.6)

    def wrap(self, text: str, room: float, most_lines: int) -> list[str]:
        lines: list[str] = []
        for word in one_line(text, longest=700).split():
            if lines and (len(lines) == most_lines or self.width(f"{lines[-1]} {word}") <= room):
                lines[-1] += " " + word
            else:
                lines.append(word)
        return [self.shorten(line, room) for line in lines]

    def _elided(self, text: str, room: float, tail_share: float) -> str:
        if self.width(text) <= room:
            return text

        def keeping(count: int) -> str:
            tail = round(tail_share * count)
            return text[: count - tail].rstrip() + "…" + text[len(text) - tail :]

        fitting = bisect_right(range(len(text)), room, key=lambda n: self.width(keeping(n)))
        return keeping(fitting - 1) if fitting else ""


RUN_NAME = Font(14, weight="bold")
HEADING = Font(10, weight="bold")
TITLE = Font(10.5, weight="bold")
READOUT = Font(10)
CAPTION = Font(9.5, GREY)
AXIS_LABEL = Font(9, GREY)
LEGEND = Font(8.5)
NOTE = Font(8.5, GREY)
REMARK = Font(8.5, ALARM)
TICK = Font(TICK_SIZE, GREY)


@lru_cache(maxsize=8192)
def _width(text: str, font: Font) -> float:
    return text_to_path.get_text_width_height_descent(text, font.properties, ismath=False)[0]
