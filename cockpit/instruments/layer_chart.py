"""Many named series in one chart: lines while they are few, else a heat map."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

import numpy as np

from cockpit.instruments.axis import Axis
from cockpit.instruments.charts import Chart
from cockpit.instruments.marks import Array, Dash, Heatmap, Mark
from cockpit.instruments.palette import CYCLE
from cockpit.instruments.readings import Readings
from cockpit.instruments.series import Series, buckets

_COLUMNS = 160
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
    layers = dict(zip(_without_shared_start(list(layers)), layers.values(), strict=True))
    if len(layers) > len(CYCLE):
        rows = Axis(limits=(len(layers) - 0.5, -0.5), names=tuple(layers))
        return Chart([_heatmap(run, list(layers.values()))], run.step_axis, rows, color=axis)
    marks: list[Mark] = []
    for (name, series), color, dash in zip(layers.items(), CYCLE, _DASHES, strict=False):
        label = name if len(layers) > 1 else ""
        marks += series.marks(color, label, dash) if smooth else series.line(color, label, dash)
    return Chart(marks, run.step_axis, axis)


def _without_shared_start(names: list[str]) -> list[str]:
    """Long names without the leading parts, such as "model.encoder.", that all of them have."""
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, levels)))
    if not shared or max(map(len, names)) <= _SHORT_NAME:
        return names
    return ["…" + name.split(".", shared)[-1] for name in names]


def _heatmap(run: Readings, layers: list[Series]) -> Heatmap:
    """Each cell holds the value of its steps that lies furthest from zero, so spikes survive."""
    steps = np.unique(np.concatenate([series.steps for series in layers]))
    starts = steps[buckets(steps, _COLUMNS, run.log_steps)]
    cells = np.full((len(starts), len(layers)), np.nan)
    for row, series in enumerate(layers):
        columns = np.searchsorted(starts, series.steps, side="right") - 1
        filled, firsts = np.unique(columns, return_index=True)
        values = np.where(np.isnan(series.values), np.inf, series.values)
        low, high = np.minimum.reduceat(values, firsts), np.maximum.reduceat(values, firsts)
        cells[filled, row] = np.where(-low > high, low, high)
    # Cells are centred on their steps, or the latest would fall off the end of the axis.
    reach = (steps[-1] - steps[0]) / (2 * len(steps) - 2) if len(steps) > 1 else 0.5
    borders = (starts[1:] + steps[np.searchsorted(steps, starts[1:]) - 1]) / 2
    edges = np.concatenate([[steps[0] - reach], borders, [steps[-1] + reach]])
    return Heatmap(edges, np.arange(-0.5, len(layers), dtype=float), cells)
