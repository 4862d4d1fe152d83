"""The advice on each setting, side by side across a page."""

from collections.abc import Sequence
from dataclasses import replace

from cockpit.display.sheet import Box, Sheet
from cockpit.display.style import CAPTION, HEADING
from cockpit.instruments.charts import Recommendation
from cockpit.instruments.palette import GREEN, GREY, INK, ORANGE

_BAR, _LINE, _GAP, _INDENT, _GUTTER = 19.0, 13.0, 6.0, 10.0, 28.0
_COLORS = {"raise": ORANGE, "lower": ORANGE, "keep": GREEN}
_REASON = replace(CAPTION, color=INK)
# The fewest are kept in any case, so that the axes of a live window mostly hold still.
_FEWEST_LINES, _MOST_LINES = 2, 5


def advice_height(advice: Sequence[Recommendation], width: float) -> float:
    lines = max([_FEWEST_LINES, *map(len, _reasons(advice, width))])
    return _BAR + _LINE * lines + 2 * _GAP if advice else 0.0


def draw_advice(sheet: Sheet, advice: Sequence[Recommendation], page: Box, width: float) -> None:
    """From the top of `page`. Texts are broken for `width`, for which the height was reckoned."""
    for place, (each, lines) in enumerate(zip(advice, _reasons(advice, width), strict=True)):
        unit = (page.width + _GUTTER) / len(advice)
        left = page.left + place * unit
        bar = Box(left, page.top, left + unit - _GUTTER, page.top + _BAR)
        color = _COLORS.get(each.verdict, GREY) if each.is_shown else GREY
        action = each.action if each.is_shown else "at the end of the run"
        sheet.banner(bar, color, 0.11, f"Advice on the {each.setting}: {action}", HEADING)
        for index, line in enumerate(lines if each.is_shown else (), 1):
            sheet.write(line, left + _INDENT, bar.bottom + index * _LINE, _REASON)


def _reasons(advice: Sequence[Recommendation], width: float) -> list[list[str]]:
    room = (width + _GUTTER) / max(len(advice), 1) - _GUTTER - _INDENT
    return [_REASON.wrap(each.why, room, _MOST_LINES) for each in advice]
