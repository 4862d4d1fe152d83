"""The panel's own matplotlib settings, in force only while it is built or drawn."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib.style
from matplotlib.font_manager import fontManager

from cockpit.instruments.palette import GREY, INK, SILVER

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
