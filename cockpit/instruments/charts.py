"""Prepared data, from a chart up to a screen: all that a back end needs to draw."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

from cockpit.instruments.axis import Axis
from cockpit.instruments.marks import Array, Line, Mark, Points, Symbol


@dataclass(frozen=True, eq=False)
class Milestones:
    """Steps at which something happened, whatever the height of the curves there.

    `settle` turns them into flags on the bottom edge or, with `across`, into upright lines under
    flags on the top edge. So back ends never see one.
    """

    steps: Array
    label: str
    color: str
    symbol: Symbol
    across: bool = False


@dataclass(eq=False)
class Chart:
    """Marks on one pair of axes.

    Attributes:
        color: The axis of a heat map's colours.
        readout: The current value, shown beside the title.
        step: That of the readout's value, where the keys that were read end at different steps.
        remarks: What the reader should know before trusting the picture.
        square: Whether to draw the chart as high as it is wide.
        flags: Symbols on the frame for the values that the axes cannot hold. `settle` sets them.
        milestones: Checkpoints and findings, for a chart against the step.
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
    milestones: Sequence[Milestones] = ()
    step: float | None = None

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


@dataclass(frozen=True)
class Notice:
    """A finding as plain text. One that a frame has yet to reach takes room, and is not shown."""

    code: str
    severity: str
    step: int | None
    where: str
    message: str
    fix: str
    color: str
    symbol: Symbol
    is_shown: bool = True


@dataclass(frozen=True)
class Table:
    """Plain text in columns, of which the `numeric` ones after the first are flush right."""

    title: str
    columns: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    numeric: int = 0
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Recommendation:
    """The advice on one setting as plain text. In an earlier frame it only takes room.

    Attributes:
        verdict: "raise", "lower", "keep" or "unknown".
        action: The same with its factor, such as "divide by 3".
    """

    setting: str
    verdict: str
    action: str
    why: str
    is_shown: bool = True


@dataclass(frozen=True, eq=False)
class Screen:
    """A page of panels, under its `notices`, `advice` and `tables`. Its `legend` holds for all."""

    name: str
    title: str
    subtitle: str
    rows: tuple[Row, ...]
    footnotes: tuple[str, ...] = ()
    legend: tuple[Line | Points, ...] = ()
    notices: tuple[Notice, ...] = ()
    tables: tuple[Table, ...] = ()
    advice: tuple[Recommendation, ...] = ()

    @property
    def panels(self) -> list[Panel]:
        return [panel for row in self.rows for panel in row.panels]
