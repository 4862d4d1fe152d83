"""Instruments with a line or a row for each tensor or layer."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from cockpit.instruments.axis import Axis
from cockpit.instruments.charts import Chart
from cockpit.instruments.instrument import Instrument
from cockpit.instruments.layer_chart import Stretch, layer_chart, named_series
from cockpit.instruments.readings import Readings, as_numbers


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


class ActivationGauge(Instrument):
    """One statistic of each layer's output: "mean", "std", "dead" or "saturated"."""

    keys = ("activations",)

    def __init__(self, statistic: str, title: str, axis: Axis) -> None:
        self.statistic, self.title, self.axis = statistic, title, axis

    def is_relevant(self, run: Readings) -> bool:
        return any(self._by_layer(layers) for layers in run.column("activations")[1])

    def prepare(self, run: Readings) -> Chart:
        if not (layers := named_series(run, self._stretches(run))):
            raise self.unreadable(f"the {self.statistic} of each layer")
        axis = self.axis
        if axis.ticks == "percent" and not any(series.values.any() for series in layers.values()):
            axis = replace(axis, limits=(-0.05, 1.0))
        chart = layer_chart(run, layers, axis)
        return replace(chart, readout=next(iter(layers))) if len(layers) == 1 else chart

    def _stretches(self, run: Readings) -> Iterator[Stretch]:
        steps, logged = run.column("activations")
        entries = zip(steps, map(self._by_layer, logged), strict=True)
        for names, group in groupby(entries, lambda entry: list(entry[1])):
            at, rows = zip(*group, strict=True)
            yield at, names, np.array([list(row.values()) for row in rows], dtype=float)

    def _by_layer(self, layers: object) -> dict[str, float]:
        if not isinstance(layers, dict):
            return {}
        return {
            str(name): stats[self.statistic]
            for name, stats in layers.items()
            if isinstance(stats, dict) and isinstance(stats.get(self.statistic), int | float)
        }
