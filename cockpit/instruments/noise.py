"""Instruments on what the gradient's noise says about batch size, stopping and single samples."""

from dataclasses import replace

import numpy as np

from cockpit.instruments.axis import LARGEST, Axis
from cockpit.instruments.charts import Chart
from cockpit.instruments.instrument import Instrument, SeriesInstrument
from cockpit.instruments.marks import Band, Mark
from cockpit.instruments.palette import ALARM, GREEN
from cockpit.instruments.readings import Readings, as_numbers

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


class NoiseScaleGauge(SeriesInstrument):
    """A negative estimate means no signal, so it stands for a scale beyond any, not a small one."""

    def __init__(self) -> None:
        super().__init__("noise_scale", "Noise scale", label="samples", color=GREEN)

    def prepare(self, run: Readings) -> Chart:
        series = run.series(self.keys[0])
        if not series:
            raise self.unreadable()
        no_signal = series.values < 0
        shown = replace(series, values=np.where(no_signal, np.inf, series.values))
        readout = "too large to tell" if no_signal[-1] else series.readout
        return Chart(shown.marks(self.color), run.step_axis, self.axis, readout=readout)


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
