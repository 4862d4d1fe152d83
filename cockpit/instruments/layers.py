"""Instruments on many tensors or layers: lines while they are few, else a heat map."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from cockpit.instruments.axis import Axis
from cockpit.instruments.charts import Chart
from cockpit.instruments.instrument import Instrument
from cockpit.instruments.marks import Array, Dash, Heatmap, Mark
from cockpit.instruments.palette import CYCLE
from cockpit.instruments.readings import Readings, as_numbers
from cockpit.instruments.series import Series, buckets

MAP_COLUMNS = 160

_SHORT_NAME = 18
_DASHES: tuple[Dash, ...] = ("solid", "solid", "dashed", "dashed", "dotted", "dotted")

# Steps, the names that hold at those steps, and a table of steps by names.
Stretch = tuple[Sequence[int], Sequence[str], Array]


def named_series(run: Readings, stretches: Iterable[Stretch]) -> dict[str, Series]:
    """Join the stretches by name, so that a tensor keeps its row when others come or go."""
    parts: dict[str, list[tuple[Array, Array]]] = {}
    for steps, names, table in stretches:
        at = np.array(steps, dtype=float)
        for name, values in zip(names, table.T, strict=True):
            parts.setdefault(name, []).append((at, values))
    joined = {name: map(np.concatenate, zip(*part, strict=True)) for name, part in parts.items()}
    return {
        name: Series(at, y, np.zeros(len(y), dtype=bool), np.full(len(y), np.nan), run.log_steps)
        for name, (at, y) in joined.items()
    }


def layer_chart(
    run: Readings, layers: Mapping[str, Series], axis: Axis, smooth: bool = True
) -> Chart:
    """A chart of `layers` against the step, with their values on `axis` or in its colours."""
    if (start := shared_start(list(layers))) and max(map(len, layers)) > _SHORT_NAME:
        layers = {"…" + name.removeprefix(start): series for name, series in layers.items()}
    if len(layers) > len(CYCLE):
        rows = Axis(limits=(len(layers) - 0.5, -0.5), names=tuple(layers))
        return Chart([_heatmap(run, list(layers.values()))], run.step_axis, rows, color=axis)
    marks: list[Mark] = []
    for (name, series), color, dash in zip(layers.items(), CYCLE, _DASHES, strict=False):
        label = name if len(layers) > 1 else ""
        marks += series.marks(color, label, dash) if smooth else series.line(color, label, dash)
    return Chart(marks, run.step_axis, axis)


def shared_start(names: Sequence[str]) -> str:
    """The leading parts, such as "model.encoder.", that all of the names have."""
    start = os.path.commonprefix(names)  # noqa: RUF071 (these are no paths)
    return start[: start.rfind(".") + 1]


def layer_heatmap(steps: Array, starts: NDArray[np.intp], cells: Array, gap: float) -> Heatmap:
    """A column of cells for the steps from each of `starts` on. The outer ones span `gap`."""
    # Cells are centred on their steps, or the latest would fall off the end of the axis.
    borders = (steps[starts[1:]] + steps[starts[1:] - 1]) / 2
    edges = np.concatenate([[steps[0] - gap / 2], borders, [steps[-1] + gap / 2]])
    return Heatmap(edges, np.arange(-0.5, cells.shape[1], dtype=float), cells)


def _heatmap(run: Readings, layers: list[Series]) -> Heatmap:
    """Each cell holds the value of its steps that lies furthest from zero, so spikes survive."""
    steps = np.unique(np.concatenate([series.steps for series in layers]))
    starts = buckets(steps, MAP_COLUMNS, run.log_steps)
    cells = np.full((len(starts), len(layers)), np.nan)
    for row, series in enumerate(layers):
        columns = np.searchsorted(steps[starts], series.steps, side="right") - 1
        filled, firsts = np.unique(columns, return_index=True)
        values = np.where(np.isnan(series.values), np.inf, series.values)
        low, high = np.minimum.reduceat(values, firsts), np.maximum.reduceat(values, firsts)
        cells[filled, row] = np.where(-low > high, low, high)
    gap = np.ptp(steps) / (len(steps) - 1) if len(steps) > 1 else 1
    return layer_heatmap(steps, starts, cells, gap)


class PerTensorGauge(Instrument):
    """A key that holds a list with one entry per tensor."""

    def __init__(self, key: str, title: str = "", *, label: str = "") -> None:
        self.keys, self.title, self.axis = (key,), title or key, Axis(label)

    def is_relevant(self, run: Readings) -> bool:
        """Whether there is more to see than the total."""
        return any(isinstance(v, list) and len(v) > 1 for v in run.column(self.keys[0])[1])

    def prepare(self, run: Readings) -> Chart:
        if not (tensors := named_series(run, tensor_stretches(run, self.keys[0]))):
            raise self.unreadable("a list of numbers")
        return layer_chart(run, tensors, self.axis)


def tensor_stretches(run: Readings, key: str) -> Iterator[Stretch]:
    """Stretches of steps over which the tracked tensors stay the same."""
    lists = [e for e in zip(*run.column(key), strict=True) if isinstance(e[1], list)]
    for (count, _), group in groupby(lists, lambda e: (len(e[1]), run.log.parameters_at(e[0]))):
        entries = list(group)
        table = as_numbers([values for _, values in entries])
        if table is None or table.ndim != 2:
            entries = [e for e in entries if all(isinstance(v, float | int) for v in e[1])]
            table = as_numbers([values for _, values in entries])
        if table is not None:
            steps = [step for step, _ in entries]
            yield steps, run.tensor_names(steps[0], count), table


def keyed_stretches(
    run: Readings, key: str, by_name: Callable[[object], dict[str, float]]
) -> Iterator[Stretch]:
    """The same for a key that names its layers. `by_name` reads one of its values."""
    steps, logged = run.column(key)
    entries = zip(steps, map(by_name, logged), strict=True)
    for names, group in groupby(entries, lambda entry: list(entry[1])):
        at, rows = zip(*group, strict=True)
        yield at, names, np.array([list(row.values()) for row in rows], dtype=float)


class ActivationGauge(Instrument):
    """One statistic of each layer's output: "mean", "std", "dead" or "saturated"."""

    keys = ("activations",)

    def __init__(self, statistic: str, title: str, axis: Axis) -> None:
        self.statistic, self.title, self.axis = statistic, title, axis

    def is_relevant(self, run: Readings) -> bool:
        return any(self._by_layer(layers) for layers in run.column("activations")[1])

    def prepare(self, run: Readings) -> Chart:
        if not (layers := named_series(run, keyed_stretches(run, "activations", self._by_layer))):
            raise self.unreadable(f"the {self.statistic} of each layer")
        axis = self.axis
        if axis.ticks == "percent" and not any(series.values.any() for series in layers.values()):
            axis = replace(axis, limits=(-0.05, 1.0))
        chart = layer_chart(run, layers, axis)
        return replace(chart, readout=next(iter(layers))) if len(layers) == 1 else chart

    def _by_layer(self, layers: object) -> dict[str, float]:
        if not isinstance(layers, dict):
            return {}
        return {
            str(name): stats[self.statistic]
            for name, stats in layers.items()
            if isinstance(stats, dict) and isinstance(stats.get(self.statistic), int | float)
        }
