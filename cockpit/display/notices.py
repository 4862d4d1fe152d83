"""The list of findings at the top of a screen."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cockpit.display.charts import stroke
from cockpit.display.sheet import Box, Sheet
from cockpit.display.style import CAPTION, HEADING, NOTE
from cockpit.instruments.charts import Notice
from cockpit.instruments.findings import MOST_LISTED
from cockpit.instruments.marks import Points
from cockpit.instruments.palette import GREY, INK
from cockpit.text import tally

_BAR, _LINE, _GAP = 19.0, 13.0, 6.0
_INDENT, _LABELS = 22.0, 270.0
_MESSAGE = replace(CAPTION, color=INK)


def notices_height(notices: Sequence[Notice], width: float) -> float:
    if not notices:
        return 0.0
    listed = sum(_height(notice, width) for notice in notices[:MOST_LISTED])
    return _BAR + listed + (_LINE + _GAP if notices[MOST_LISTED:] else 0) + 2 * _GAP


def draw_notices(sheet: Sheet, notices: Sequence[Notice], page: Box, width: float) -> None:
    """From the top of `page`. Texts are broken for `width`, for which the height was reckoned."""
    if not notices:
        return
    shown = [notice for notice in notices if notice.is_shown]
    color = shown[0].color if shown else GREY
    bar = replace(page, bottom=page.top + _BAR)
    counts = tally(notice.severity for notice in shown) or "none yet"
    sheet.banner(bar, color, 0.11, f"Findings: {counts}", HEADING)
    top = bar.bottom + _GAP
    for notice in notices[:MOST_LISTED]:
        if notice.is_shown:
            _draw_notice(sheet, notice, page.left, top + 10, width)
        top += _height(notice, width)
    if rest := Counter(notice.code for notice in notices[MOST_LISTED:] if notice.is_shown):
        codes = ", ".join(code if n == 1 else f"{code} ({n:,})" for code, n in rest.items())
        text = f"`cockpit diagnose` also lists {rest.total():,} more: {codes}"
        sheet.write(CAPTION.shorten(text, width - _INDENT), page.left + _INDENT, top + 10, CAPTION)


def _draw_notice(sheet: Sheet, notice: Notice, left: float, baseline: float, width: float) -> None:
    x, y = np.array([left + 11]), np.array([baseline - 3.5])
    sheet.place(stroke(Points(x, y, symbol=notice.symbol, color=notice.color, size=6), x, y))
    room = _LABELS - _INDENT - 12
    sheet.write(HEADING.shorten(notice.code, room), left + _INDENT, baseline, HEADING)
    when = "" if notice.step is None else f" at step {notice.step:,}"
    detail = notice.severity + when + (", " if notice.where else "")
    detail += NOTE.shorten_name(notice.where, room - NOTE.width(detail) - 4)
    sheet.write(NOTE.shorten(detail, room), left + _INDENT, baseline + _LINE, NOTE)
    message, fix = _lines(notice, width)
    for index, line in enumerate([*message, *fix]):
        font = _MESSAGE if index < len(message) else CAPTION
        sheet.write(line, left + _LABELS, baseline + index * _LINE, font)


def _lines(notice: Notice, width: float) -> tuple[list[str], list[str]]:
    room, fix = width - _LABELS, notice.fix and f"Fix: {notice.fix}"
    return _MESSAGE.wrap(notice.message, room, 2), CAPTION.wrap(fix, room, 2)


def _height(notice: Notice, width: float) -> float:
    return _LINE * max(sum(map(len, _lines(notice, width))), 2) + _GAP
