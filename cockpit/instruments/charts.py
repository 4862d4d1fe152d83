"""Prepared data, from a chart up to a screen: all that a back end needs to draw."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

from cockpit.instruments.axis import Axis
from cockpit.instruments.marks import Line, Mark, Points


@dataclass(eq=False)
class Chart:
    """Marks on one pair of axes.

    Attributes:
        color: The axis of a heat map's colours.
        readout: The current value, shown beside the title.
        remarks: What the reader should know before trusting the picture.
        square: Whether to draw the chart as high as it is wide.
        flags: Symbols on the frame for the values that the axes cannot hold. `settle` sets them.
    """

    marks: Sequence[Mark]
    x: Axis = field(default_factory=Axis)
    y: Axis = field(default_factory=Axis)
    _: KW_ONLY
    color: Axis = field(default_factory=Axis)
    readout: str = ""
    remarks: Sequence[str] = ()
    square: bool = False
    flags: Sequence[Points] = ()

    def __post_init__(self) -> None:
        self.marks = tuple(self.marks)
        for mark in self.marks:
            if not isinstance(mark, Mark):
                raise TypeError(f"a chart is made of marks, not of {type(mark).__name__}")


@dataclass(frozen=True, eq=False)
class Panel:
    """What one instrument shows: charts side by side, or a message on why there are none.

    Attributes:
        legend: The labelled marks. A heat map among them stands for its colour scale.
    """

    title: str
    charts: tuple[Chart, ...] = ()
    message: str = ""
    readout: str = ""
    remarks: tuple[str, ...] = ()
    legend: tuple[Mark, ...] = ()


@dataclass(frozen=True)
class Heading:
    """A caption over `span` neighbouring panels."""

    text: str
    color: str
    span: int = 1


@dataclass(frozen=True, eq=False)
class Row:
    """Panels side by side. `widths` are their shares, and `height` is 1 for a usual row."""

    panels: tuple[Panel, ...]
    widths: tuple[float, ...]
    headings: tuple[Heading, ...] = ()
    height: float = 1.0


@dataclass(frozen=True, eq=False)
class Screen:
    """A page of panels. Its `legend` holds for all of them."""

    name: str
    title: str
    subtitle: str
    rows: tuple[Row, ...]
    footnotes: tuple[str, ...] = ()
    legend: tuple[Line | Points, ...] = ()

    @property
    def panels(self) -> list[Panel]:
        return [panel for row in self.rows for panel in row.panels]
