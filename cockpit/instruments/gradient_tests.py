"""The instrument on the noise of the mini-batch gradient."""

import numpy as np

from cockpit.instruments.axis import Axis
from cockpit.instruments.charts import Chart
from cockpit.instruments.instrument import Instrument
from cockpit.instruments.marks import Band, Dash, Line, Mark, Points
from cockpit.instruments.palette import BLUE, GREEN, INK, ORANGE
from cockpit.instruments.readings import Readings

_STYLES: dict[str, tuple[str, str, Dash]] = {
    "norm_test": (GREEN, "norm", "solid"),
    "inner_product_test": (ORANGE, "inner product", "solid"),
    "orthogonality_test": (BLUE, "orthogonality", "dashed"),
}
_WIDEST = 1e6


class GradientTestsGauge(Instrument):
    """The latest noise around the gradient's tip, beside the history of the three tests."""

    title = "Gradient tests"
    keys = tuple(_STYLES)
    hint = "Track NormTest, InnerTest and OrthoTest."

    def prepare(self, run: Readings) -> list[Chart]:
        tests = {key: series for key in self.keys if (series := run.series(key))}
        if not tests:
            raise self.unreadable()
        history = [mark for key, series in tests.items() for mark in series.marks(*_STYLES[key])]
        latest = {key: float(series.values[-1]) for key, series in tests.items()}
        readout = next(f"{_STYLES[key][1]} {series.readout}" for key, series in tests.items())
        radii = {key: radius for key, radius in latest.items() if 0 <= radius < _WIDEST}
        return [
            _noise_around_gradient(radii),
            Chart(history, run.step_axis, readout=readout),
        ]


def _noise_around_gradient(radii: dict[str, float]) -> Chart:
    """The gradient as an arrow of length 1 that ends at the origin, amid its standard errors."""
    reach = 1.2 * max([1.0, *radii.values()])
    far = np.array([-2 * _WIDEST, 2 * _WIDEST])
    marks: list[Mark] = []
    if (r := radii.get("orthogonality_test")) is not None:
        marks.append(Band(far, np.full(2, -r), np.full(2, r), color=BLUE, opacity=0.13))
    if (r := radii.get("inner_product_test")) is not None:
        marks.append(Band(np.array([-r, r]), far[[0, 0]], far[[1, 1]], color=ORANGE, opacity=0.33))
    if (r := radii.get("norm_test")) is not None:
        angles = np.linspace(0, 2 * np.pi, 73)
        marks.append(Line(r * np.cos(angles), r * np.sin(angles), color=GREEN))
    marks += [
        Line(np.array([-1.0, -0.04 * reach]), np.zeros(2), color=INK, width=1.4),
        Points(np.array([-0.05 * reach]), np.zeros(1), color=INK, symbol="right", size=5.5),
    ]
    return Chart(
        marks,
        Axis("along g", limits=(-reach, reach)),
        Axis("noise / ‖g‖", limits=(-reach, reach)),
        square=True,
        remarks=[] if radii else ["the latest noise is too large to draw, or not finite"],
    )
