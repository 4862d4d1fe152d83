"""The panel's own matplotlib settings, and its fonts, which measure and shorten text in points."""

import re
import warnings
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal

import matplotlib.style
from matplotlib.font_manager import FontProperties, fontManager
from matplotlib.textpath import text_to_path

from cockpit.instruments.palette import ALARM, GREY, INK, SILVER
from cockpit.text import one_line

TICK_SIZE = 8.5
TICK_ROOM = 6.0
GRID = "#e9ecef"

# For names in scripts that DejaVu Sans lacks.
_FALLBACK_FONTS = (
    "Noto Sans CJK JP",
    "Noto Sans CJK SC",
    "WenQuanYi Zen Hei",
    "Droid Sans Fallback",
    "Noto Sans Devanagari",
    "Noto Sans Thai",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "Malgun Gothic",
)


@cache
def font_families() -> list[str]:
    installed = {font.name for font in fontManager.ttflist}
    return ["sans-serif", *(name for name in _FALLBACK_FONTS if name in installed)]


@contextmanager
def panel_style() -> Iterator[None]:
    """Matplotlib's defaults and ours in place of the user's, who gets theirs back afterwards."""
    with matplotlib.style.context(["default", _settings()]), warnings.catch_warnings():
        # A missing glyph shows as a box, which says enough.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _settings() -> dict[str, Any]:
    ticks = {"color": SILVER, "labelcolor": GREY, "labelsize": TICK_SIZE}
    ticks |= {"major.size": 2.5, "major.width": 0.7, "major.pad": TICK_ROOM - 2.5}
    return {
        "font.family": font_families(),
        "font.sans-serif": ["DejaVu Sans"],
        "text.color": INK,
        # Names come from a log, and a dollar sign in one is no formula.
        "text.parse_math": False,
        # Without hinting a text has the same width at every resolution, so it can be measured once.
        "text.hinting": "no_hinting",
        "axes.edgecolor": SILVER,
        "axes.linewidth": 0.7,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.axisbelow": True,
        "grid.color": GRID,
        "grid.linewidth": 0.6,
        # Publishers refuse Type 3 fonts.
        "pdf.fonttype": 42,
        "svg.fonttype": "none",
        "svg.hashsalt": "cockpit",
        **{f"{axis}tick.{name}": value for axis in "xy" for name, value in ticks.items()},
    }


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
