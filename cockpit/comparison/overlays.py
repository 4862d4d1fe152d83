"""Instruments with a line for each setting, in the band of its seeds.

They take their data from the single run's.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import NamedTuple

import numpy as np

from cockpit.comparison.discovery import warn
from cockpit.comparison.run import ACCURACIES, Run
from cockpit.comparison.settings import Setting, spelled
from cockpit.instruments import (
    Axis,
    Band,
    Chart,
    Line,
    Panel,
    Points,
    Readings,
    Rule,
    SeriesInstrument,
)
from cockpit.instruments.axis import LARGEST, time_axis
from cockpit.instruments.histograms import latest_histogram, occupied
from cockpit.instruments.marks import Array, Dash, Mark
from cockpit.instruments.palette import CYCLE
from cockpit.instruments.performance import VitalGauge
from cockpit.instruments.series import FEWEST_TO_AVERAGE, envelope, lower_bounds, thinned
from cockpit.instruments.step_size import (
    ALPHA_AXIS,
    ALPHA_GRID,
    alpha_density,
    alpha_points,
    within_reach,
)
from cockpit.log import Log, LogError, read_log

# Dashes repeat the difference between the colours that some readers see as alike.
_DASHES: tuple[Dash, ...] = ("solid", "solid", "dashed", "dotted", "dashed", "dotted")
_DASHES += ("dashed", "dotted", "solid", "dashed", "solid", "solid")
STYLES = tuple(zip(cycle(CYCLE), _DASHES, strict=False))


@dataclass(frozen=True, eq=False)
class Contender:
    """A setting in a picture. `readings` are empty for a run without a log."""

    setting: Setting
    readings: dict[Run, Readings]
    color: str
    dash: Dash

    def line(self, x: Array, y: Array, label: str = "") -> Line:
        return Line(x, y, color=self.color, dash=self.dash, label=label, curve=self.setting.label)

    def curve_of(self, run: Run) -> str:
        """The name of a run that is drawn apart from the other seeds."""
        is_alone = len(self.setting.runs) == 1
        return self.setting.label + ("" if is_alone else f", seed {run.seed}")

    @property
    def legend_key(self) -> Line:
        seeds, diverged = len(self.setting.runs), self.setting.diverged
        if seeds == 1:
            note = " (diverged)" if diverged else ""
        else:
            note = f" ({seeds} seeds" + (f", {diverged} diverged)" if diverged else ")")
        return self.line(np.empty(0), np.empty(0), self.setting.label + note)


def styled(settings: Sequence[Setting], read: Callable[[Run], Readings]) -> list[Contender]:
    """Read the runs of the first settings, as many as there are styles to tell them apart."""
    return [
        Contender(setting, {run: read(run) for run in setting.runs}, *style)
        for setting, style in zip(settings, STYLES, strict=False)
    ]


def log_of(run: Run) -> Log:
    if run.log is not None:
        return run.log
    try:
        return Log() if run.log_file is None else read_log(run.log_file)
    except LogError as error:  # The result file still has the losses.
        warn(f"left out: {error}")
        return Log()


Curve = tuple[Array, Array]
Curves = Mapping[Run, Curve]

_BAND_OPACITY = 0.17
_MOST_BINS = 400


class Spread(NamedTuple):
    """The lowest, the median and the highest of several curves."""

    x: Array
    low: Array
    median: Array
    high: Array


def spread_of(curves: Sequence[Curve], log_steps: bool = False) -> Spread:
    """Curves need not share their x. Each counts from its first finite value to its last."""
    usable = [(x[kept], y[kept]) for x, y in curves if (kept := np.abs(y) <= LARGEST).any()]
    if not usable:
        return Spread(*np.empty((4, 0)))
    x = np.unique(np.concatenate([x[thinned(x, y, log_steps)] for x, y in usable]))
    table = np.array([np.interp(x, *curve, left=np.nan, right=np.nan) for curve in usable])
    return Spread(x, np.nanmin(table, 0), np.nanmedian(table, 0), np.nanmax(table, 0))


def series_panel(
    instrument: SeriesInstrument, contenders: Sequence[Contender], smooth: bool = True
) -> Panel | None:
    """One quantity against the step. None if no run has tried to measure it."""
    key = instrument.keys[0]
    whole = {run: instrument.series(r) for c in contenders for run, r in c.readings.items()}
    # A line through lower bounds would pass for a low value.
    read = {run: series.where(~series.is_open) for run, series in whole.items()}
    bounds = {run: (b.steps, b.values) for run, s in whole.items() if (b := s.bounds().thinned())}

    def curve(run: Run, _: Readings) -> Curve:
        series = read[run].averaged() if smooth else read[run]
        if key == "d2init" and (series.values.any() or len(series) == 1):
            series = series.where(series.values.cumsum() != 0)  # A log axis has no place for 0.
        return series.steps, series.values

    curves = _collect(contenders, curve)
    raw = None
    is_averaged = smooth and any(len(series) >= FEWEST_TO_AVERAGE for series in read.values())
    if is_averaged and isinstance(instrument, VitalGauge):
        raw = {run: (read[run].steps, read[run].values) for run in curves}
    chart = _against_time(contenders, curves, "step", instrument.axis, raw, bounds)
    if chart is not None and instrument.reference is not None:
        height, label = instrument.reference
        chart.marks = (Rule(height, label=label), *chart.marks)
    return _panel(instrument.title, key, chart, contenders, {**bounds, **curves})


def metric_panel(key: str, contenders: Sequence[Contender]) -> Panel | None:
    """A loss or an accuracy, against the epoch if any run knows no steps, and else the step."""

    def by_step(run: Run, readings: Readings) -> Curve:
        series = readings.series(key)
        return (series.steps, series.values) if key in run.final else (np.empty(0), np.empty(0))

    def by_epoch(run: Run, readings: Readings) -> Curve:
        steps, values = by_step(run, readings)
        epochs = readings.series("epoch_count")
        if key in run.by_epoch:
            # What `discard` takes from the log, it takes from the result too.
            first = epochs.values[0] if epochs and readings.discard else 0
            x = np.arange(len(run.by_epoch[key]), dtype=float)
            return x[x >= first], run.by_epoch[key][x >= first]
        if not epochs or not np.isfinite(epochs.values).all():
            return np.empty(0), np.empty(0)
        return np.interp(steps, epochs.steps, epochs.values), values

    stepwise, epochwise = _collect(contenders, by_step), _collect(contenders, by_epoch)
    has_results = any(run.by_epoch for run in epochwise)
    in_epochs = has_results and len(epochwise) >= len(stepwise)
    curves = epochwise if in_epochs else stepwise
    axis = Axis()
    if key in ACCURACIES:
        is_share = not any((values > 1).any() for _, values in curves.values())
        axis = Axis(scale="linear", ticks="percent" if is_share else "number")
    chart = _against_time(contenders, curves, "epoch" if in_epochs else "step", axis)
    return _panel(spelled(key).capitalize(), key, chart, contenders, curves)


def alpha_panel(contenders: Sequence[Contender]) -> Panel | None:
    """The distribution of alpha over each run, or its few values, and the median of all seeds."""

    def finite_alphas(_: Run, readings: Readings) -> Curve:
        series = readings.series("alpha")
        series = series.where(np.isfinite(series.values))
        return series.steps, series.values

    alphas = _collect(contenders, finite_alphas)
    marks: list[Mark] = []
    for contender in contenders:
        if seeds := [alphas[run][1] for run in _representative(contender, alphas)]:
            median, height = (
                within_reach(np.median(np.concatenate(seeds), keepdims=True)),
                np.ones(1),
            )
            if many := [values for values in seeds if len(values) >= FEWEST_TO_AVERAGE]:
                spread = spread_of([(ALPHA_GRID, alpha_density(values)) for values in many])
                height = np.interp(median, spread.x, spread.median)
                marks += _banded(contender, spread)
            few = [values for values in seeds if len(values) < FEWEST_TO_AVERAGE]
            marks += [replace(alpha_points(values, contender.color), size=3) for values in few]
            marks.append(Points(median, height, color=contender.color, size=7))
    x = replace(ALPHA_AXIS, label="α  (−1: no progress, 1: opposite wall)")
    chart = Chart(marks, x, Axis(limits=(0, 1.08), ticks="none"), readout="● median")
    return _panel("Alpha", "alpha", chart if marks else None, contenders, alphas)


def histogram_panel(contenders: Sequence[Contender]) -> Panel | None:
    """The last histogram of gradient elements, as a density, since runs differ in their bins."""

    steps: dict[int, bool] = {}  # And whether each is recent.

    def cumulative(_run: Run, readings: Readings) -> Curve:
        latest = latest_histogram(readings, "hist_1d", "edges")
        if latest is None or latest[1].sum() <= 0:
            return np.empty(0), np.empty(0)
        step, counts, (edges,) = latest
        steps[step] = steps.get(step, True) and readings.is_recent(step)
        return edges, np.append(0, counts.cumsum()) / counts.sum()

    shares = _collect(contenders, cumulative)
    spreads = {
        contender: _densities([shares[run] for run in runs])
        for contender in contenders
        if (runs := _representative(contender, shares))
    }
    chart = None
    if spreads:
        heights = np.concatenate([spread.high for spread in spreads.values()])
        floor = heights[heights > 0].min() / 3
        marks = [mark for c, spread in reversed(spreads.items()) for mark in _stairs(c, spread)]
        y = Axis("density", "log", (floor, 3 * heights.max()))
        readout = "last step"
        if not all(steps.values()):
            first, last = min(steps), max(steps)
            readout = f"steps {first:,} to {last:,}" if first < last else f"step {last:,}"
        chart = Chart(marks, Axis("per-sample gradient element", "linear"), y, readout=readout)
    return _panel("Gradient elements", "hist_1d", chart, contenders, shares)


def _densities(shares: Sequence[Curve]) -> Spread:
    """Histograms as staircases on the coarsest of their bins, so that no detail is made up."""
    width = max(np.ptp(edges) / (len(edges) - 1) for edges, _ in shares)
    ends = np.array([occupied(edges, np.diff(below)) for edges, below in shares])
    width = max(width, np.ptp(ends) / _MOST_BINS)
    origin = max(shares, key=lambda curve: np.ptp(curve[0]))[0][0]
    first, last = np.floor((ends.min() - origin) / width), np.ceil((ends.max() - origin) / width)
    edges = origin + width * np.arange(first, last + 1)
    table = np.array([np.diff(np.interp(edges, *curve)) for curve in shares])
    # Edges that differ only by rounding spill a sliver of a count into an empty bin.
    one_count = min(steps[steps > 0].min() for steps in (np.diff(below) for _, below in shares))
    table = np.where(table > one_count / 20, table / width, 0).repeat(2, axis=1)
    return Spread(edges.repeat(2)[1:-1], table.min(0), np.median(table, 0), table.max(0))


def _stairs(contender: Contender, spread: Spread) -> list[Mark]:
    """A line for each stretch of filled bins. Drops to the floor would bury the tails."""
    is_filled = spread.median > 0
    stretches = np.split(np.arange(len(is_filled)), np.flatnonzero(np.diff(is_filled)) + 1)
    lines = [contender.line(spread.x[s], spread.median[s]) for s in stretches if is_filled[s[0]]]
    return [*lines, *(mark for mark in _banded(contender, spread) if isinstance(mark, Band))]


def _collect(contenders: Sequence[Contender], curve: Callable[[Run, Readings], Curve]) -> Curves:
    curves = {run: curve(run, r) for c in contenders for run, r in c.readings.items()}
    return {run: (x, y) for run, (x, y) in curves.items() if len(x)}


def _representative(contender: Contender, curves: Curves) -> list[Run]:
    """The seeds that make up a band. Diverged ones are no part of it."""
    return [run for run in contender.setting.runs if run in curves and not run.diverged]


def _against_time(
    contenders: Sequence[Contender],
    curves: Curves,
    unit: str,
    y_axis: Axis,
    raw: Curves | None = None,
    bounds: Curves | None = None,
) -> Chart | None:
    """With the `raw` values behind averaged curves, bands hold all of those, spikes included.

    `bounds` are the lower bounds of values that are not known.
    """
    bounds = bounds or {}
    if not curves and not bounds:
        return None
    log_steps = next(iter(contenders[0].readings.values())).log_steps
    marks: list[Mark] = []
    healthy: list[Array] = [np.empty(0)]
    for contender in reversed(contenders):  # The best is drawn last, on top.
        seeds = _representative(contender, curves)
        spread = spread_of([curves[run] for run in seeds], log_steps)
        if raw and seeds:
            band = _envelope(contender, [raw[run] for run in seeds], log_steps)
            marks = [band, *marks, contender.line(spread.x, spread.median)]
            healthy += [band.low, band.high]
        else:
            marks += _banded(contender, spread)
            healthy += [spread.low, spread.high]
        for run in filter(curves.__contains__, contender.setting.runs):
            x, y = curves[run]
            if run.diverged:
                name = contender.curve_of(run)
                if raw:
                    marks.insert(
                        0, replace(_envelope(contender, [raw[run]], log_steps), curve=name)
                    )
                alone = spread_of([(x, y)], log_steps)
                marks.append(replace(contender.line(alone.x, alone.median), width=0.9, curve=name))
                marks.append(
                    Points(alone.x[-1:], alone.median[-1:], color=contender.color, symbol="cross")
                )
            unplaced = np.flatnonzero(~(np.abs(y) <= LARGEST))
            unplaced = unplaced[thinned(x[unplaced], y[unplaced], log_steps)]
            marks.append(Points(x[unplaced], y[unplaced], color=contender.color))
        for run in _representative(contender, bounds):
            marks.append(
                replace(lower_bounds(*bounds[run], contender.color), curve=contender.curve_of(run))
            )
    # A diverging run leaves the picture, and does not flatten all the others.
    if (values := np.concatenate(healthy)).size and any(run.diverged for run in curves):
        y_axis = y_axis.fitted(values, margin=0.12)
    times = np.concatenate([x for x, _ in (*curves.values(), *bounds.values())])
    return Chart(marks, time_axis(times, log_steps, unit), y_axis)


def _envelope(contender: Contender, curves: Sequence[Curve], log_steps: bool) -> Band:
    """From the lowest to the highest finite value that any curve has in each stretch of steps."""
    x, y = np.concatenate(curves, axis=1)
    order = np.argsort(x, kind="stable")
    order = order[np.abs(y[order]) <= LARGEST]
    extremes = envelope(x[order], y[order], log_steps)
    return Band(
        *extremes, color=contender.color, opacity=0.1, outline=0.7, curve=contender.setting.label
    )


def _banded(contender: Contender, spread: Spread) -> list[Mark]:
    marks: list[Mark] = [contender.line(spread.x, spread.median)]
    if (spread.low != spread.high).any():
        x, low, _, high = spread
        name = contender.setting.label
        marks.append(Band(x, low, high, color=contender.color, opacity=_BAND_OPACITY, curve=name))
    if len(spread.x) < FEWEST_TO_AVERAGE:
        marks.append(Points(spread.x, spread.median, color=contender.color, size=3.4))
    return marks


def _panel(
    title: str, key: str, chart: Chart | None, contenders: Sequence[Contender], curves: Curves
) -> Panel | None:
    """The chart with the notes of every run, or else the reason why the key was skipped."""
    readings = [readings for c in contenders for readings in c.readings.values()]
    if chart is None:
        reason = next(filter(None, (run.skip_reason(key) for run in readings)), "")
        return Panel(title, message=f"Skipped: {reason}") if reason else None
    remarks = [method for run in readings for method in run.methods(key)]
    # Once a run has diverged, everything is skipped in it, which the legend has said already.
    healthy = [r for c in contenders for run, r in c.readings.items() if not run.diverged]
    remarks += [f"some skipped: {why}" for run in healthy if (why := run.skip_reason(key))][:1]
    absent = [
        contender.setting.label
        for contender in contenders
        if not any(run in curves or run.diverged for run in contender.setting.runs)
    ]
    if absent:
        remarks.append(f"no data for {'; '.join(absent)}")
    return Panel(title, (chart,), readout=chart.readout, remarks=tuple(dict.fromkeys(remarks)))
