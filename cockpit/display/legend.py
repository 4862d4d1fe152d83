"""The lines under a panel's title: its legend, its colour scale and its remarks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.collections import PolyCollection

from cockpit.display.charts import COLORMAP, stroke
from cockpit.display.sheet import Box, Sheet
from cockpit.display.style import LEGEND, READOUT, REMARK, Font
from cockpit.instruments.axis import Axis
from cockpit.instruments.charts import Panel
from cockpit.instruments.marks import Band, Bars, Heatmap, Line, Mark, Points, Rule
from cockpit.text import typeset

LINE_HEIGHT = 12.0

_MOST_LINES = 3
_SWATCH, _RAMP, _SPACE, _GAP = 14.0, 44.0, 4.0, 10.0


@dataclass(frozen=True)
class Entry:
    """A text, perhaps after a swatch, which perhaps follows a `prefix`."""

    text: str
    font: Font
    mark: Mark | None = None
    prefix: str = ""

    @property
    def swatch_width(self) -> float:
        if self.mark is None:
            return 0.0
        return _RAMP if isinstance(self.mark, Heatmap) else _SWATCH

    @property
    def swatch_start(self) -> float:
        return self.font.width(self.prefix) + _SPACE if self.prefix else 0.0

    @property
    def text_start(self) -> float:
        return self.swatch_start + (self.swatch_width + _SPACE if self.mark else 0.0)

    @property
    def width(self) -> float:
        return self.text_start + self.font.width(self.text)


def legend_lines(panel: Panel, room: float) -> list[list[Entry]]:
    """The entries, broken into lines of `room` points. Remarks are the last thing to give way."""
    longest = room / 2 - _SWATCH - _SPACE - _GAP if len(panel.legend) > 2 else room - 2 * _SWATCH
    keys = [
        _color_scale(mark, panel, room)
        if isinstance(mark, Heatmap)
        else Entry(LEGEND.shorten_name(mark.label, longest), LEGEND, mark)
        for mark in panel.legend
    ]
    remarks = [Entry(line, REMARK) for line in REMARK.wrap(" · ".join(panel.remarks), room, 2)]
    for shown in range(len(keys), -1, -1):
        rest = [Entry(f"+{len(keys) - shown} more", LEGEND)] if shown < len(keys) else []
        lines = _broken([*keys[:shown], *rest, *remarks], room)
        if len(lines) <= _MOST_LINES:
            break
    return lines


def page_legend_lines(marks: Sequence[Line | Points], room: float) -> list[list[Entry]]:
    """The legend of a whole screen, which leaves nothing out."""
    labels = (READOUT.shorten(mark.label, room - 2 * _SWATCH) for mark in marks)
    # Trailing spaces set the entries further apart than those of a panel.
    entries = [Entry(f"{text}   ", READOUT, mark) for text, mark in zip(labels, marks, strict=True)]
    return _broken(entries, room)


def draw_legend(sheet: Sheet, lines: list[list[Entry]], left: float, baseline: float) -> None:
    for index, line in enumerate(lines):
        x, y = left, baseline + index * LINE_HEIGHT
        for entry in line:
            sheet.write(entry.prefix, x, y, entry.font)
            if entry.mark is not None:
                start = x + entry.swatch_start
                _draw_swatch(sheet, entry.mark, Box(start, y - 6.5, start + entry.swatch_width, y))
            sheet.write(entry.text, x + entry.text_start, y, entry.font)
            x += entry.width + _GAP


def _broken(entries: list[Entry], room: float) -> list[list[Entry]]:
    lines: list[list[Entry]] = []
    for entry in entries:
        if lines and sum(other.width + _GAP for other in lines[-1]) + entry.width <= room:
            lines[-1].append(entry)
        else:
            lines.append([entry])
    return lines


def _color_scale(mark: Heatmap, panel: Panel, room: float) -> Entry:
    axis = next((chart.color for chart in panel.charts if chart.color.ticks != "none"), Axis())
    low, high = (
        f"{end:.0%}" if axis.ticks == "percent" and abs(end) < 100 else typeset(end, 2)
        for end in axis.ends
    )
    label = ", ".join(filter(None, [axis.label, "" if axis.scale == "linear" else axis.scale]))
    for text in (f"{high}   {label}", f"{high}   {axis.label}"):
        if (entry := Entry(text.rstrip(), LEGEND, mark, low)).width <= room:
            return entry
    return Entry(high, LEGEND, mark, low)


def _draw_swatch(sheet: Sheet, mark: Mark, box: Box) -> None:
    middle = (box.top + box.bottom) / 2
    match mark:
        case Line() | Rule() | Points():
            x = np.array([box.left, box.right])
            x = x.mean(keepdims=True) if isinstance(mark, Points) else x
            sheet.place(stroke(mark, x, np.full(len(x), middle)))
        case Band() | Bars():
            sheet.fill(box, mark.color, min(1.0, 1.8 * mark.opacity))
        case Heatmap():
            # Each strip reaches to the right end under the next one, which leaves no seams.
            starts = np.linspace(box.left, box.right, 22, endpoint=False)
            strips = [
                [(x, box.top), (box.right, box.top), (box.right, box.bottom), (x, box.bottom)]
                for x in starts
            ]
            colors = COLORMAP(np.linspace(0, 1, len(strips)))
            sheet.place(PolyCollection(strips, facecolors=colors, linewidths=0))
