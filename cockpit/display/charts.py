"""One chart as matplotlib artists: its axes, their labels, its marks and its marginals."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from matplotlib.ticker import NullLocator

from cockpit.display.sheet import Box, Sheet
from cockpit.display.style import AXIS_LABEL, TICK, TICK_ROOM
from cockpit.display.ticks import PanelLocator, choose_ticks
from cockpit.instruments.axis import LARGEST, Axis
from cockpit.instruments.charts import Chart
from cockpit.instruments.marks import Array, Band, Bars, Heatmap, Line, Mark, Points, Rule
from cockpit.instruments.palette import ALARM, RAMP, SILVER

COLORMAP = LinearSegmentedColormap.from_list("cockpit", RAMP).with_extremes(
    over=ALARM, under=SILVER
)

_DASHES = {"solid": (None, None), "dashed": (3.2, 1.4), "dotted": (1, 1.1)}
_MARKERS = {
    "circle": "o",
    "square": "s",
    "diamond": "D",
    "cross": "x",
    "up": "^",
    "down": "v",
    "right": ">",
}
BELOW_AXES = 30.0

_LABEL_ROOM = 15.0
_MARGINAL = 17.0


def draw_mark(axes: Axes, mark: Mark, chart: Chart) -> None:
    match mark:
        case Line() | Points():
            axes.add_artist(stroke(mark, mark.x, mark.y))
        case Rule():
            line = stroke(mark, np.array([0.0, 1.0]), np.full(2, mark.y))
            line.set_transform(axes.get_yaxis_transform())
            axes.add_artist(line)
        case Band():
            x, y = np.append(mark.x, mark.x[::-1]), np.append(mark.high, mark.low[::-1])
            _area(axes, x, y, mark, mark.outline)
        case Bars():
            floor = np.clip(0.0, min(chart.y.ends), max(chart.y.ends))
            _area(axes, *staircase(mark.edges, mark.heights, floor), mark, 0)
        case Heatmap():
            shades = _shades(mark.values, chart.color).T
            # As an image: thousands of cells would swell a vector file, and show seams.
            axes.pcolormesh(
                mark.x_edges,
                mark.y_edges,
                shades,
                cmap=COLORMAP,
                norm=Normalize(0, 1),
                rasterized=True,
            )


def stroke(mark: Line | Points | Rule, x: Array, y: Array) -> Line2D:
    """A line in the style of `mark`, for a chart or for its legend."""
    line = Line2D(x, y, color=mark.color, alpha=mark.opacity, solid_capstyle="round")
    if isinstance(mark, Points):
        is_outlined = mark.hollow or mark.symbol == "cross"
        line.set(linestyle="none", marker=_MARKERS[mark.symbol], markersize=mark.size)
        line.set_markeredgewidth((0.6 if mark.hollow else 1.2) if is_outlined else 0)
        line.set_markerfacecolor("none" if mark.hollow else mark.color)
    elif isinstance(mark, Line):
        line.set(linewidth=mark.width, dashes=_DASHES[mark.dash])
    else:
        line.set(linewidth=0.9, dashes=(4, 2.5))
    return line


def staircase(edges: Array, heights: Array, floor: float) -> tuple[Array, Array]:
    """The outline of a histogram."""
    return np.repeat(edges, 2), np.concatenate([[floor], np.repeat(heights, 2), [floor]])


def _area(axes: Axes, x: Array, y: Array, mark: Band | Bars, outline: float) -> None:
    if x.size:
        area = Polygon(np.column_stack([x, y]), linewidth=outline, joinstyle="round")
        area.set_facecolor(to_rgba(mark.color, mark.opacity))
        area.set_edgecolor(to_rgba(mark.color, min(1, 0.1 + 0.75 * outline)))
        axes.add_artist(area)


def _shades(values: Array, axis: Axis) -> Array:
    """Values from 0 to 1 along the colour axis; above 1 if not finite, below 0 if too small."""
    shades = axis.fraction(values.clip(-LARGEST, LARGEST)).clip(0, 1)
    off_scale = np.where(np.abs(values) > LARGEST, 2.0, -1.0)
    return np.where(axis.can_place(values) | np.isnan(values), shades, off_scale)


def left_margin(chart: Chart, height: float) -> float:
    """The room that the y axis needs for its labels, beside a plotting area of `height`."""
    height -= _MARGINAL if _with_marginals(chart) else 0
    labels = choose_ticks(chart.y, chart.y.ends, round(height, 2), False).values()
    widest = max(map(TICK.width, labels), default=0)
    return widest + TICK_ROOM + (_LABEL_ROOM if chart.y.label else 0)


def draw_chart(sheet: Sheet, chart: Chart, area: Box, margin: float, name: str) -> None:
    """Draw into the plotting `area`, with labels in the `margin` left of it, and below it."""
    label_x = area.left - margin + AXIS_LABEL.size
    if heatmap := _with_marginals(chart):
        area = area.inset(top=_MARGINAL, right=_MARGINAL)
        _draw_marginals(sheet, chart, heatmap, area)
    axes = sheet.axes(area, name)
    _set_up(axes, chart.x, across=True)
    _set_up(axes, chart.y, across=False)
    if not any(isinstance(mark, Heatmap) for mark in chart.marks) and not chart.square:
        axes.grid(True, axis="x" if chart.y.names or chart.y.ticks == "none" else "y")
    for mark in chart.marks:
        draw_mark(axes, mark, chart)
    for flag in chart.flags:
        axes.add_artist(stroke(flag, flag.x, flag.y)).set(clip_on=False, zorder=5)

    x_label = AXIS_LABEL.shorten(chart.x.label, area.width + 20)
    y_label = AXIS_LABEL.shorten(chart.y.label, area.height + 10)
    x, y = (area.left + area.right) / 2, (area.top + area.bottom) / 2
    sheet.write(x_label, x, area.bottom + BELOW_AXES - 3, AXIS_LABEL, "center")
    sheet.write(y_label, label_x, y, AXIS_LABEL, "center", upright=True)


def _set_up(axes: Axes, scale: Axis, across: bool) -> None:
    axis = axes.xaxis if across else axes.yaxis
    if scale.scale != "linear":
        set_scale = axes.set_xscale if across else axes.set_yscale
        set_scale("function", functions=(scale.forward, scale.inverse))
    locator = PanelLocator(scale, across)
    axis.set_major_locator(locator)
    axis.set_major_formatter(locator.label)
    axis.set_minor_locator(NullLocator())
    (axes.set_xlim if across else axes.set_ylim)(scale.limits)
    # Fixed places spare matplotlib from measuring every tick label for texts that stay empty.
    axis.set_label_coords(0, 0)
    axes.set_title("", y=1)


def _with_marginals(chart: Chart) -> Heatmap | None:
    return next((m for m in chart.marks if isinstance(m, Heatmap) and m.marginals), None)


def _draw_marginals(sheet: Sheet, chart: Chart, heatmap: Heatmap, area: Box) -> None:
    """The logarithms of the sums, along the top and the right side of `area`."""
    along, height = _marginal(heatmap.x_edges, np.nansum(heatmap.values, axis=1), chart.x)
    above = np.column_stack([area.left + along * area.width, area.top - height])
    along, height = _marginal(heatmap.y_edges, np.nansum(heatmap.values, axis=0), chart.y)
    beside = np.column_stack([area.right + height, area.bottom - along * area.height])
    for outline in (above, beside):
        sheet.place(Polygon(outline, color=SILVER, lw=0))


def _marginal(edges: Array, sums: Array, axis: Axis) -> tuple[Array, Array]:
    shares = axis.fraction(edges).clip(0, 1)
    heights = np.log1p(np.nan_to_num(sums).clip(0))
    along, heights = staircase(shares, heights / max(heights.max(), 1e-9), 0)
    return along, 2 + (_MARGINAL - 2) * heights
