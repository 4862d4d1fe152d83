"""A table of text across a page."""

from dataclasses import replace
from itertools import accumulate

from cockpit.display.sheet import Box, Sheet
from cockpit.display.style import CAPTION, HEADING, NOTE
from cockpit.instruments.charts import Table
from cockpit.instruments.palette import INK
from cockpit.text import one_line

_BAR, _LINE, _GAP, _INDENT, _GUTTER = 19.0, 13.0, 6.0, 10.0, 22.0
_CELL = replace(CAPTION, color=INK)


def table_height(table: Table, width: float) -> float:
    lines = len(table.rows) + bool(table.rows) + len(_note_lines(table, width))
    return _BAR + _LINE * lines + 2 * _GAP


def draw_table(sheet: Sheet, table: Table, page: Box, width: float) -> None:
    """From the top of `page`. Texts are fitted to `width`, for which the height was reckoned."""
    sheet.banner(replace(page, bottom=page.top + _BAR), INK, 0.09, table.title, HEADING)
    left, baseline = page.left + _INDENT, page.top + _BAR + _LINE + 2
    widths = _widths(table, width - _INDENT)
    starts = list(accumulate((column + _GUTTER for column in widths), initial=left))
    for place, row in enumerate([table.columns, *table.rows] if table.rows else []):
        font = _CELL if place else CAPTION
        for index, (cell, start, room) in enumerate(zip(row, starts, widths, strict=False)):
            if 0 < index <= table.numeric:
                sheet.write(font.shorten_name(cell, room), start + room, baseline, font, "right")
            else:
                sheet.write(font.shorten_name(cell, room), start, baseline, font)
        baseline += _LINE
    for line in _note_lines(table, width):
        sheet.write(line, left, baseline, NOTE)
        baseline += _LINE


def _widths(table: Table, width: float) -> list[float]:
    """Where they do not fit, the widest columns give way."""
    columns = zip(table.columns, *table.rows, strict=True)
    wanted = [max(_CELL.width(one_line(cell)) for cell in column) + 1 for column in columns]
    free, limit = width - _GUTTER * (len(wanted) - 1), width
    for place, column in enumerate(sorted(wanted)):
        if column > (share := free / (len(wanted) - place)):
            limit = share
            break
        free -= column
    return [min(column, limit) for column in wanted]


def _note_lines(table: Table, width: float) -> list[str]:
    return [line for note in table.notes for line in NOTE.wrap(note, width - _INDENT, 3)]
