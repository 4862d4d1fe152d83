"""Fix the axes and the legend of panels, so that back ends have nothing left to decide."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cockpit.instruments.axis import LARGEST, Axis
from cockpit.instruments.charts import Chart, Panel
from cockpit.instruments.marks import Array, Band, Bars, Heatmap, Line, Mark, Points, Rule, Symbol
from cockpit.instruments.palette import ALARM, SILVER

_MOST_FLAGS = 80
_MOST_UPRIGHTS = 8


def settle(frames: Sequence[Panel]) -> list[Panel]:
    """Give the frames of one instrument the same axes and legend. A still is a single frame."""
    drawn = [panel for panel in frames if panel.charts]
    if not drawn:
        # An early frame may not know yet why there is nothing to show.
        return list(frames[-1:]) * len(frames)
    final = drawn[-1]
    alike = [panel for panel in drawn if _form(panel) == _form(final)]
    empty = [_shared_axes(charts) for charts in zip(*(p.charts for p in alike), strict=True)]
    settled = [
        tuple(map(_placed, panel.charts, empty)) if panel in alike else tuple(empty)
        for panel in frames
    ]
    keys = {
        label: mark
        for charts in reversed(settled)
        for chart in charts
        for label, mark in _legend_keys(chart)
    }
    legend = tuple(keys.values())
    return [
        replace(panel, charts=charts, message="", legend=legend)
        for panel, charts in zip(frames, settled, strict=True)
    ]


def _form(panel: Panel) -> list[bool]:
    return [bool(chart.y.names) for chart in panel.charts]


def _shared_axes(frames: Sequence[Chart]) -> Chart:
    marks = [mark for chart in frames for mark in chart.marks]
    maps = [mark for mark in marks if isinstance(mark, Heatmap)]
    xs, ys = zip(*map(_coordinates, marks), strict=True) if marks else ((), ())
    return Chart(
        (),
        _shared_axis([chart.x for chart in frames], xs, margin=0 if maps else 0.04),
        _shared_axis([chart.y for chart in frames], ys, margin=0 if maps else 0.07),
        color=_shared_axis([c.color for c in frames], [m.values.ravel() for m in maps], margin=0),
        square=frames[-1].square,
    )


def _shared_axis(frames: list[Axis], values: Sequence[Array], margin: float) -> Axis:
    axis = frames[-1]
    if axis.limits is not None:
        ends = [end for frame in frames for end in frame.limits or ()]
        low, high = min(ends), max(ends)
        axis = replace(axis, limits=(low, high) if axis.limits[0] < axis.limits[1] else (high, low))
    return axis.fitted(np.concatenate([np.empty(0), *values]), margin)


def _coordinates(mark: Mark) -> tuple[Array, Array]:
    match mark:
        case Line() | Points():
            return mark.x, mark.y
        case Band():
            return mark.x, np.concatenate([mark.low, mark.high])
        case Bars():
            return mark.edges, np.append(mark.heights, 0.0)
        case Rule():
            return np.empty(0), np.array([mark.y])
        case Heatmap():
            return mark.x_edges, mark.y_edges


def _placed(chart: Chart, axes: Chart) -> Chart:
    """`chart` on the given axes, with flags in place of the values that they cannot hold."""
    samples = [mark for mark in chart.marks if isinstance(mark, Line | Points)]
    x = np.concatenate([np.empty(0), *(mark.x for mark in samples)])
    y = np.concatenate([np.empty(0), *(mark.y for mark in samples)])
    on_x_axis = axes.x.can_place(x)
    uprights, symbols = _milestones(chart, axes)
    return replace(
        chart,
        marks=[*uprights, *(_within(mark, axes.x, axes.y) for mark in chart.marks)],
        flags=(*_flags(x[on_x_axis], y[on_x_axis], axes), *symbols),
        milestones=(),
        x=axes.x,
        y=replace(axes.y, names=chart.y.names),
        color=axes.color,
    )


def _within(mark: Mark, x: Axis, y: Axis) -> Mark:
    match mark:
        case Line() | Points():
            kept = x.can_place(mark.x) & y.can_place(mark.y)
            return replace(mark, x=np.where(kept, mark.x, np.nan), y=np.where(kept, mark.y, np.nan))
        case Band():
            kept = x.can_place(mark.x) & ~np.isnan(mark.low) & ~np.isnan(mark.high)
            low, high = np.clip([mark.low[kept], mark.high[kept]], min(y.ends), max(y.ends))
            across = np.clip(mark.x[kept], min(x.ends), max(x.ends))
            return replace(mark, x=across, low=low, high=high)
        case Bars():
            heights = np.clip(np.nan_to_num(mark.heights), min(y.ends), max(y.ends))
            return replace(mark, edges=np.clip(mark.edges, -LARGEST, LARGEST), heights=heights)
        case Heatmap():
            across, up = (np.clip(e, -LARGEST, LARGEST) for e in (mark.x_edges, mark.y_edges))
            return replace(mark, x_edges=across, y_edges=up)
        case Rule():
            return mark


def _flags(x: Array, y: Array, axes: Chart) -> Iterator[Points]:
    bottom, top = axes.y.ends
    below = ~axes.y.can_place(y) & (y < 1)
    kinds: list[tuple[str, Symbol, float, Array]] = [
        ("NaN", "cross", top, x[np.isnan(y)]),
        ("+∞", "up", top, x[y > LARGEST]),
        ("≤ 0" if axes.y.scale == "log" else "−∞", "down", bottom, x[below]),
    ]
    for label, symbol, height, where in kinds:
        if where.size:
            where = _spread_out(np.unique(where), axes.x)
            heights = np.full(where.size, height)
            yield Points(where, heights, symbol=symbol, color=ALARM, size=4.5, label=label)


def _milestones(chart: Chart, axes: Chart) -> tuple[list[Line], list[Points]]:
    bottom, top = axes.y.ends
    uprights, symbols = [], []
    for kind in chart.milestones:
        if not (x := _spread_out(np.unique(kind.steps), axes.x)).size:
            continue
        y, size = np.full(x.size, top if kind.across else bottom), 6 if kind.across else 4.5
        symbols.append(
            Points(x, y, symbol=kind.symbol, size=size, color=kind.color, label=kind.label)
        )
        # More lines would hide the curves.
        if kind.across and x.size <= _MOST_UPRIGHTS:
            ends = np.tile([bottom, top, np.nan], x.size)
            uprights.append(Line(np.repeat(x, 3), ends, color=kind.color, dash="dotted", width=1))
    return uprights, symbols


def _spread_out(x: Array, axis: Axis) -> Array:
    """The first of `x` in each short stretch of the axis, so that a lone one is never dropped."""
    stretches = np.floor(axis.fraction(x) * _MOST_FLAGS)
    inside = (stretches >= 0) & (stretches <= _MOST_FLAGS)
    return x[inside][np.unique(stretches[inside], return_index=True)[1]]


def _legend_keys(chart: Chart) -> Iterator[tuple[str, Mark]]:
    for mark in (*chart.marks, *chart.flags):
        if not isinstance(mark, Heatmap):
            if mark.label:
                yield mark.label, mark
            continue
        yield "", mark
        off_scale = mark.values[~chart.color.can_place(mark.values) & ~np.isnan(mark.values)]
        alarming = np.abs(off_scale) > LARGEST
        for label, color, cells in (("not finite", ALARM, alarming), ("≤ 0", SILVER, ~alarming)):
            if cells.any():
                yield label, Bars(np.arange(2.0), np.ones(1), color=color, label=label)
