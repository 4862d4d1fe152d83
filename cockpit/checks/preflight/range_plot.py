"""The range test's curve."""

import math
import os

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg

from cockpit.display.figure import PanelFigure
from cockpit.display.files import picture_path
from cockpit.display.style import panel_style
from cockpit.instruments.palette import ALARM, BLUE, GREEN, GREY, INK, ORANGE
from cockpit.text import number

# The configured, the best and the suggested rate.
Marks = tuple[float | None, float | None, float | None]


def plot_range_test(
    title: str,
    rates: list[float],
    losses: list[float],
    untrained: float | None,
    marks: Marks,
    file: str | os.PathLike[str] | None,
) -> PanelFigure:
    path = None if file is None else picture_path(file)
    with panel_style():
        figure = PanelFigure(figsize=(7, 3.8), dpi=100, layout="constrained")
        FigureCanvasAgg(figure)
        axes = figure.add_subplot()
        axes.set_title(title, loc="left", fontsize=10.5, fontweight="bold", pad=10)
        _draw(axes, dict(zip(rates, losses, strict=True)), untrained, marks)
        figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=8.5)
    if path is not None:
        figure.save(path)
    return figure


def _draw(axes: Axes, losses: dict[float, float], untrained: float | None, marks: Marks) -> None:
    configured, best, suggested = marks
    curve = [loss if math.isfinite(loss) else math.nan for loss in losses.values()]
    axes.plot(list(losses), curve, "o-", color=BLUE, markersize=4)
    if untrained is not None:
        axes.axhline(untrained, color=GREY, linestyle=":", linewidth=1, label="untrained")
    if diverged := [rate for rate, loss in losses.items() if math.isinf(loss)]:
        on_top, edge = [1.0] * len(diverged), axes.get_xaxis_transform()
        axes.plot(
            diverged, on_top, "x", color=ALARM, transform=edge, clip_on=False, label="diverged"
        )
    if configured:
        label = f"configured {number(configured)}"
        axes.axvline(configured, color=INK, linestyle="--", linewidth=1, label=label)
    points = (("best", best, "D", ORANGE), ("suggested", suggested, "o", GREEN))
    for name, rate, symbol, color in points:
        if rate is not None:
            label = f"{name} {number(rate)}"
            axes.plot(rate, losses[rate], symbol, color=color, markersize=8, label=label)
    finite = [loss for loss in losses.values() if math.isfinite(loss)]
    is_wide = bool(finite) and 0 < 30 * min(finite) < max(finite)
    axes.set(xscale="log", yscale="log" if is_wide else "linear")
    for axis in (axes.xaxis, *[axes.yaxis] * is_wide):
        axis.set_major_formatter(lambda value, _: f"{value:g}")
        axis.set_minor_formatter(lambda value, _: "")
    axes.set_xlabel("learning rate", color=GREY)
    axes.set_ylabel("late loss", color=GREY)
    axes.grid(True)
