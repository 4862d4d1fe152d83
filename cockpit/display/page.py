"""The layout of a screen. Margins come from measured text, so no solver has to run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from matplotlib.figure import Figure

from cockpit.display.advice import advice_height, draw_advice
from cockpit.display.charts import BELOW_AXES, draw_chart, left_margin, stroke
from cockpit.display.legend import LINE_HEIGHT, Entry, draw_legend, legend_lines, page_legend_lines
from cockpit.display.sheet import Box, Sheet
from cockpit.display.style import CAPTION, GRID, HEADING, NOTE, READOUT, RUN_NAME, TITLE
from cockpit.display.tables import draw_table, table_height
from cockpit.instruments.charts import Notice, Panel, Row, Screen
from cockpit.instruments.findings import MOST_LISTED
from cockpit.instruments.marks import Points
from cockpit.instruments.palette import GREY, INK
from cockpit.text import one_line, tally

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


_WIDTH = 1100.0
_MARGIN, _GUTTER = 20.0, 28.0
_BANNER, _HEADING, _ROW, _ROW_GAP, _FOOTNOTE = 32.0, 28.0, 172.0, 11.0, 13.0
_TITLE, _LEGEND_LINE = 15.0, 17.0
# Charts with the usual tick labels line up on this margin.
_USUAL_MARGIN = 48.0
_TEXT_WIDTH = _WIDTH - 2 * _MARGIN


def page_size(screen: Screen) -> tuple[float, float]:
    """The width and height in inches for which the screen is designed."""
    height = _fixed_height(screen) + _ROW * sum(row.height for row in screen.rows)
    return _WIDTH / 72, height / 72


def draw_page(figure: Figure, screen: Screen) -> None:
    """Fill a figure that is at least of the `page_size`. Call this under `panel_style`."""
    sheet = Sheet(figure)
    page = sheet.box.inset(_MARGIN, _MARGIN / 2, _MARGIN, _MARGIN / 2)
    _draw_banner(sheet, screen, page)
    flexible = sheet.box.height - _fixed_height(screen)
    top = page.top + _BANNER
    draw_notices(sheet, screen.notices, replace(page, top=top), _TEXT_WIDTH)
    top += notices_height(screen.notices, _TEXT_WIDTH)
    draw_advice(sheet, screen.advice, replace(page, top=top), _TEXT_WIDTH)
    top += advice_height(screen.advice, _TEXT_WIDTH)
    for table in screen.tables:
        draw_table(sheet, table, replace(page, top=top), _TEXT_WIDTH)
        top += table_height(table, _TEXT_WIDTH)
    for line in page_legend_lines(screen.legend, _TEXT_WIDTH):
        draw_legend(sheet, [line], page.left, top + 8)
        top += _LEGEND_LINE
    for row in screen.rows:
        cells = _cells(row, page)
        if row.headings:
            _draw_headings(sheet, row, cells, top)
            top += _HEADING
        height = flexible * row.height / sum(row.height for row in screen.rows)
        _draw_row(sheet, row, [replace(cell, top=top, bottom=top + height) for cell in cells])
        top += height + _ROW_GAP
    for text in _footnote_lines(screen):
        sheet.write(text, page.left, top + 8, NOTE)
        top += _FOOTNOTE


def _fixed_height(screen: Screen) -> float:
    rows = sum(_ROW_GAP + (_HEADING if row.headings else 0) for row in screen.rows)
    legend = _LEGEND_LINE * len(page_legend_lines(screen.legend, _TEXT_WIDTH))
    notices = notices_height(screen.notices, _TEXT_WIDTH)
    notices += advice_height(screen.advice, _TEXT_WIDTH)
    notices += sum(table_height(table, _TEXT_WIDTH) for table in screen.tables)
    return _MARGIN + _BANNER + notices + legend + rows + _FOOTNOTE * len(_footnote_lines(screen))


def _footnote_lines(screen: Screen) -> list[str]:
    return [line for note in screen.footnotes for line in NOTE.wrap(note, _TEXT_WIDTH, 4)]


def _cells(row: Row, page: Box) -> list[Box]:
    unit = (page.width + _GUTTER) / sum(row.widths)
    starts = accumulate(row.widths[:-1], initial=0.0)
    return [
        replace(page, left=page.left + a * unit, right=page.left + (a + width) * unit - _GUTTER)
        for a, width in zip(starts, row.widths, strict=True)
    ]


def _draw_banner(sheet: Sheet, screen: Screen, page: Box) -> None:
    baseline = page.top + 18
    name = RUN_NAME.shorten_name(screen.title, page.width / 2)
    sheet.write(name, page.left, baseline, RUN_NAME)
    subtitle = CAPTION.shorten(screen.subtitle, page.width / 2 - _GUTTER)
    sheet.write(subtitle, page.right, baseline, CAPTION, "right")


def _draw_headings(sheet: Sheet, row: Row, cells: list[Box], top: float) -> None:
    first = 0
    for heading in row.headings:
        bar = Box(cells[first].left, top, cells[first + heading.span - 1].right, top + 19)
        sheet.banner(bar, heading.color, 0.09, heading.text, replace(HEADING, color=heading.color))
        first += heading.span


def _draw_row(sheet: Sheet, row: Row, cells: list[Box]) -> None:
    legends = [legend_lines(p, cell.width) for p, cell in zip(row.panels, cells, strict=True)]
    # Every chart of a row starts at the same height, below the longest legend. One line is kept
    # in any case, so that the axes hold still when a remark turns up in mid-run.
    legend_height = LINE_HEIGHT * max(1, *map(len, legends))
    for panel, legend, cell in zip(row.panels, legends, cells, strict=True):
        _draw_caption(sheet, panel, legend, cell)
        if panel.charts:
            _draw_charts(
                sheet, panel, cell.inset(top=_TITLE + legend_height + 6, bottom=BELOW_AXES)
            )
        else:
            _draw_message(sheet, panel.message, cell.inset(top=_TITLE + 3, bottom=3))


def _draw_caption(sheet: Sheet, panel: Panel, legend: list[list[Entry]], cell: Box) -> None:
    baseline = cell.top + 10
    beside_title = cell.width - TITLE.width(one_line(panel.title)) - 11
    readout = READOUT.shorten_name(panel.readout, max(cell.width * 0.45, beside_title))
    room = cell.width - (READOUT.width(readout) + 10 if readout else 0)
    font = TITLE if panel.charts else replace(TITLE, color=GREY)
    sheet.write(font.shorten_name(panel.title, room), cell.left, baseline, font)
    sheet.write(readout, cell.right, baseline, READOUT, "right")
    draw_legend(sheet, legend, cell.left, baseline + LINE_HEIGHT + 1.5)


def _draw_charts(sheet: Sheet, panel: Panel, box: Box) -> None:
    """Square charts take the width they need, and the others share the rest."""
    margins = [left_margin(chart, box.height) for chart in panel.charts]
    if box.width > 4 * _USUAL_MARGIN:
        margins[0] = max(margins[0], _USUAL_MARGIN)
    margins[1:] = [margin + 14 for margin in margins[1:]]
    free = box.width - sum(margins)
    squares = sum(chart.square for chart in panel.charts)
    side = min(box.height, free / len(panel.charts))
    shared = (free - squares * side) / max(len(panel.charts) - squares, 1)
    right = box.left
    for chart, margin in zip(panel.charts, margins, strict=True):
        left = right + margin
        right = left + max(side if chart.square else shared, 1)
        top = box.bottom - max(side, 1) if chart.square else box.top
        draw_chart(sheet, chart, Box(left, top, right, box.bottom), margin, panel.title)


def _draw_message(sheet: Sheet, message: str, box: Box) -> None:
    sheet.fill(box, GRID, 0.45)
    lines = CAPTION.wrap(message, box.width - 24, max(int(box.height // 14) - 1, 1))
    first = (box.top + box.bottom) / 2 - 7 * (len(lines) - 1) + 3
    for index, line in enumerate(lines):
        sheet.write(line, (box.left + box.right) / 2, first + 14 * index, CAPTION, "center")
