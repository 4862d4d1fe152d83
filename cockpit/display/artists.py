"""Each kind of mark as matplotlib artists."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon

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
