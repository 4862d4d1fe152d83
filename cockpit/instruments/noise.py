"""Instruments on the gradient's noise, and what it says about batch size, stopping and samples."""

from dataclasses import replace

import numpy as np

from cockpit.instruments.axis import LARGEST, Axis
from cockpit.instruments.charts import Chart
from cockpit.instruments.instrument import Instrument, SeriesInstrument
from cockpit.instruments.marks import Band, Dash, Line, Mark, Points
from cockpit.instruments.palette import ALARM, BLUE, GREEN, INK, ORANGE
from cockpit.instruments.readings import Readings, as_numbers
from cockpit.instruments.series import Series

MEAN_GSNR = SeriesInstrument("mean_gsnr", "Mean GSNR", label="signal / noise", color=GREEN)
CABS = SeriesInstrument("cabs", "CABS", label="suggested batch size", color=GREEN)
EARLY_STOPPING = SeriesInstrument(
    "early_stopping",
    "Early stopping",
    label="criterion",
    reference=(0, "stop above this line"),
    color=GREEN,
)

_MOST_SAMPLES = 8
_STYLES: dict[str, tuple[str, str, Dash]] = {
    "norm_test": (GREEN, "norm", "solid"),
    "inner_product_test": (ORANGE, "inner product", "solid"),
    "orthogonality_test": (BLUE, "orthogonality", "dashed"),
}
_WIDEST = 1e6


class NoiseScaleGauge(SeriesInstrument):
    """Older logs have a negative value where there is no signal. It stands for an infinite one."""

    def __init__(self) -> None:
        super().__init__("noise_scale", "Noise scale", label="samples", scale="log", color=GREEN)

    def series(self, run: Readings) -> Series:
        series = super().series(run)
        return replace(series, values=np.where(series.values < 0, np.inf, series.values))

    def prepare(self, run: Readings) -> Chart:
        chart = super().prepare(run)
        return replace(chart, readout="too large to tell") if chart.readout == "∞" else chart


NOISE_SCALE = NoiseScaleGauge()


class TopSamplesGauge(Instrument):
    """The samples of the latest batch with the largest gradients."""

    title = "Most influential samples"
    keys = ("top_samples",)

    def prepare(self, run: Readings) -> Chart:
        steps, logged = run.column("top_samples")
        top = logged[-1] if isinstance(logged[-1], dict) else {}
        norms, names = as_numbers(top.get("norms")), top.get("ids") or top.get("rows")
        if norms is None or not isinstance(names, list) or norms.shape != (len(names),):
            raise self.unreadable("as many rows as norms")
        median, label = top.get("median_norm"), "gradient norm"
        if isinstance(median, int | float) and 0 < median < LARGEST:
            norms, label = norms / median, "gradient norm / median of the batch"
        finite = np.abs(norms) < LARGEST / 10
        longest = 1.05 * max(norms[finite].max(initial=0), 0) or 1.0
        order = np.argsort(-np.where(finite, norms, np.inf), kind="stable")[:_MOST_SAMPLES]
        bars: list[Mark] = [
            Band(
                np.array([0, norms[sample] if finite[sample] else longest]),
                np.full(2, rank - 0.33),
                np.full(2, rank + 0.33),
                color=GREEN if finite[sample] else ALARM,
                opacity=0.8,
                label="" if finite[sample] else "not finite",
            )
            for rank, sample in enumerate(order)
        ]
        rows = Axis(
            "sample" if top.get("ids") else "row in the batch",
            limits=(len(order) - 0.4, -0.6),
            names=tuple(str(names[sample]) for sample in order),
        )
        return Chart(bars, Axis(label, limits=(0, longest)), rows, readout=f"step {steps[-1]:,}")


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
        return [_noise_around_gradient(radii), Chart(history, run.step_axis, readout=readout)]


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
