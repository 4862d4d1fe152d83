"""The instrument on the parameters themselves, for toy problems."""

from typing import Any

import numpy as np

from cockpit.instruments.axis import Axis
from cockpit.instruments.charts import Chart
from cockpit.instruments.instrument import Instrument
from cockpit.instruments.layers import layer_chart, named_series
from cockpit.instruments.marks import Array, Line, Mark, Points
from cockpit.instruments.palette import BLUE, INK, ORANGE
from cockpit.instruments.readings import Readings, as_numbers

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
