"""Instruments on the optimizer's steps: their size, and their path on toy problems."""

from typing import Any

import numpy as np

from cockpit.instruments.axis import Axis
from cockpit.instruments.charts import Chart
from cockpit.instruments.instrument import Instrument, NothingToShow
from cockpit.instruments.layers import layer_chart, named_series
from cockpit.instruments.marks import Array, Band, Line, Mark, Points
from cockpit.instruments.palette import BLUE, INK, ORANGE
from cockpit.instruments.readings import Readings, as_numbers, total_norm
from cockpit.instruments.series import FEWEST_TO_AVERAGE
from cockpit.text import counted, typeset

_REACH = 1.5
_LATEST, _FEWEST_RECENT = 5, 10
ALPHA_GRID = np.linspace(-_REACH, _REACH, 151)
ALPHA_AXIS = Axis("α   (−1: no progress,  0: minimum,  1: opposite wall)", limits=(-_REACH, _REACH))


class AlphaGauge(Instrument):
    """Where on the local parabola of the loss the steps land."""

    title = "Alpha"
    keys = ("alpha",)
    hint = "Track Alpha."

    def prepare(self, run: Readings) -> Chart:
        series = run.series("alpha")
        if not series:
            raise self.unreadable()
        finite = np.isfinite(series.values)
        steps, alphas = series.steps[finite], series.values[finite]
        if not alphas.size:
            raise NothingToShow("No value of alpha is finite.")
        marks = _alpha_marks(steps, alphas)
        remarks = []
        if beyond := int((np.abs(alphas) > _REACH).sum()):
            remarks.append(f"{beyond:,} beyond ±{_REACH}")
        if not finite.all():
            remarks.append(f"{counted(int((~finite).sum()), 'value')} not finite")
        return Chart(
            [Line(ALPHA_GRID, _parabola(ALPHA_GRID), color=INK, width=1.1), *marks],
            ALPHA_AXIS,
            Axis(limits=(0, 2.45), ticks="none"),
            step=steps[-1],
            readout=f"median {typeset(float(np.median(alphas)), 2)}",
            remarks=remarks,
        )


class DistanceGauge(Instrument):
    """How far the parameters are from where they began, and how far one step takes them."""

    title = "Distance and update size"
    keys = ("d2init", "update_size")
    hint = "Track Distance and UpdateSize."

    def prepare(self, run: Readings) -> Chart:
        distance, update = (run.series(key, total_norm) for key in self.keys)
        if not distance and not update:
            raise self.unreadable("a list of norms")
        marks: list[Mark] = []
        if distance:
            # The distance starts at zero by definition, which deserves no flag on a log axis.
            has_moved = distance.values.cumsum() != 0
            moved = distance.where(has_moved) if has_moved.any() else distance
            marks += moved.line(BLUE, "distance from start")
        if update:
            marks += update.marks(ORANGE, "update size")
        readout = f"distance {distance.readout}" if distance else update.readout
        step = (distance or update).steps[-1]
        return Chart(marks, run.step_axis, Axis("L2 norm"), readout=readout, step=step)


def _alpha_marks(steps: Array, alphas: Array) -> list[Mark]:
    """All values and the latest ones: densities where they are many, and else points."""
    if len(alphas) < FEWEST_TO_AVERAGE:
        dots = alpha_points(alphas, BLUE, "values, earliest at the bottom")
        latest = Points(dots.x[-1:], dots.y[-1:], color=ORANGE, size=5.5, label="latest")
        return [dots, latest, _median_on_parabola(alphas, BLUE)]
    recent = alphas[steps >= steps[-1] - 0.1 * (steps[-1] - steps[0])]
    marks = _distribution(alphas, BLUE, "all steps")
    if len(recent) >= _FEWEST_RECENT:
        return marks + _distribution(recent, ORANGE, "last 10%")
    return [*marks, alpha_points(alphas[-_LATEST:], ORANGE, f"last {_LATEST} values")]


def _distribution(alphas: Array, color: str, label: str) -> list[Mark]:
    floor, density = 0 * ALPHA_GRID, alpha_density(alphas)
    area = Band(ALPHA_GRID, floor, density, color=color, opacity=0.3, outline=1.2, label=label)
    return [area, _median_on_parabola(alphas, color)]


def _median_on_parabola(alphas: Array, color: str) -> Points:
    median = within_reach(np.median(alphas, keepdims=True))
    return Points(median, _parabola(median), color=color, size=7.5)


def alpha_points(alphas: Array, color: str, label: str = "") -> Points:
    """A point for each value, in their order from the height 0 up to 1."""
    heights = np.linspace(0, 1, len(alphas) + 2)[1:-1]
    return Points(within_reach(alphas), heights, color=color, opacity=0.85, label=label)


def within_reach(alphas: Array) -> Array:
    """Outliers just inside the ends of the axis, where a symbol still shows whole."""
    return np.clip(alphas, -0.97 * _REACH, 0.97 * _REACH)


def _parabola(alpha: Array) -> Array:
    """α², lifted clear of the densities."""
    return 1.15 + 0.52 * alpha**2


def alpha_density(alphas: Array) -> Array:
    """A kernel density estimate on the grid that peaks at 1. Outliers count at its ends."""
    alphas = np.clip(alphas, -_REACH, _REACH)
    bandwidth = np.clip(0.7 * alphas.std() * len(alphas) ** -0.2, 0.035, 0.2)
    nearest = np.rint((alphas + _REACH) / (ALPHA_GRID[1] - ALPHA_GRID[0])).astype(int)
    kernel = np.exp(-0.5 * ((ALPHA_GRID[:, None] - ALPHA_GRID) / bandwidth) ** 2)
    density = (kernel * np.bincount(nearest, minlength=len(ALPHA_GRID))).sum(axis=1)
    return density / density.max()


_MOST_PARAMETERS = 200
_MOST_POINTS = 2000


class TrajectoryGauge(Instrument):
    """Each parameter against the step, and for two of them the path through their plane."""

    title = "Parameters"
    keys = ("params",)

    def prepare(self, run: Readings) -> list[Chart]:
        logged = zip(*run.column("params"), strict=True)
        vectors = {step: vector for step, value in logged if (vector := _flattened(value)).size}
        if not vectors:
            raise self.unreadable("a list of each tensor's values")
        size = vectors[max(vectors)].size
        steps = [step for step, vector in vectors.items() if vector.size == size]
        path = np.array([vectors[step][:_MOST_PARAMETERS] for step in steps])
        names = [f"θ[{index}]" for index in range(path.shape[1])]
        series = named_series(run, [(steps, names, path)])
        chart = layer_chart(run, series, Axis("value"), smooth=False)
        if size > _MOST_PARAMETERS:
            chart.remarks = [f"the first {_MOST_PARAMETERS} of {size:,}"]
        return [_plane(path), chart] if size == 2 else [chart]


def _flattened(tensors: Any) -> Array:
    parts = [as_numbers(t) for t in (tensors if isinstance(tensors, list) else [tensors])]
    return np.concatenate([np.empty(0), *(part.ravel() for part in parts if part is not None)])


def _plane(path: Array) -> Chart:
    finite = np.isfinite(path).all(axis=1)
    path = path[finite]
    kept = np.linspace(0, len(path) - 1, min(len(path), _MOST_POINTS)).astype(int)
    x, y = path[kept].T
    marks: list[Mark] = [Line(x, y, color=BLUE, width=1.0, opacity=0.7)]
    if len(x) <= 200:
        marks.append(Points(x, y, color=BLUE, size=3.2))
    marks += [
        Points(x[:1], y[:1], color=INK, symbol="square", size=6, label="start"),
        Points(x[-1:], y[-1:], color=ORANGE, symbol="diamond", size=6, label="latest"),
    ]
    remarks = [] if finite.all() else ["some steps are not finite"]
    return Chart(
        marks, Axis("θ[0]", "linear"), Axis("θ[1]", "linear"), remarks=remarks, square=True
    )
