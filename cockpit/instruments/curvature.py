"""Instruments on the curvature of the loss."""

from collections.abc import Sequence

import numpy as np

from cockpit.instruments.axis import LARGEST, Axis
from cockpit.instruments.charts import Chart
from cockpit.instruments.instrument import Instrument, SeriesInstrument
from cockpit.instruments.marks import Band, Points
from cockpit.instruments.palette import INK, PURPLE
from cockpit.instruments.readings import Readings, as_numbers, total

TOP_EIGENVALUE = SeriesInstrument(
    "max_ev", "Top eigenvalue", label="λₘₐₓ(H)", color=PURPLE, hint="Track HessMaxEV."
)
TRACE = SeriesInstrument(
    "trace", "Hessian trace", label="tr H", reduce=total, color=PURPLE, hint="Track HessTrace."
)
BATCH_SHARPNESS = SeriesInstrument(
    "batch_sharpness", "Batch sharpness", label="gᵀHg / ‖g‖²", color=PURPLE
)
STABILITY = SeriesInstrument(
    "stability",
    "Stability",
    label="eigenvalue / limit",
    reference=(1, "edge of stability"),
    color=PURPLE,
)


class TICGauge(Instrument):
    """Takeuchi's information criterion: gradient noise measured against curvature."""

    title = "TIC"
    keys = ("tic_diag", "tic_trace")
    hint = "Track TICDiag or TICTrace."

    def shown_keys(self, run: Readings) -> Sequence[str]:
        return [key for key in self.keys if run.series(key)][:1]

    def prepare(self, run: Readings) -> Chart:
        if not (keys := self.shown_keys(run)):
            raise self.unreadable()
        series = run.series(keys[0])
        axis = Axis("TIC (diagonal)" if keys[0] == "tic_diag" else "TIC (trace)")
        marks = series.marks(PURPLE)
        return Chart(marks, run.step_axis, axis, readout=series.readout, step=series.steps[-1])


class SpectrumGauge(Instrument):
    """The latest density of the Hessian's eigenvalues, from Lanczos nodes and weights."""

    title = "Hessian spectrum"
    keys = ("spectrum",)

    def prepare(self, run: Readings) -> Chart:
        steps, spectra = run.column("spectrum")
        spectrum = spectra[-1] if isinstance(spectra[-1], dict) else {}
        nodes, weights = as_numbers(spectrum.get("nodes")), as_numbers(spectrum.get("weights"))
        if nodes is None or weights is None or nodes.shape != weights.shape:
            raise self.unreadable("as many nodes as weights")
        usable = (np.abs(nodes) < LARGEST / 10) & (weights > 0) & (weights < LARGEST)
        if not usable.any():
            raise self.unreadable("finite nodes with positive weights")
        nodes, shares = nodes[usable], weights[usable] / weights[usable].sum()
        width = 0.008 * max(np.ptp(nodes), 0.1 * np.abs(nodes).max(), 1e-12)
        grid = np.linspace(nodes.min() - 7 * width, nodes.max() + 7 * width, 400)
        smoothed = (np.exp(-0.5 * ((grid[:, None] - nodes) / width) ** 2) * shares).sum(axis=1)
        floor = max(shares.min() / 10, 1e-12)
        return Chart(
            [
                Band(grid, 0 * grid, smoothed, color=PURPLE, outline=1.0, label="smoothed"),
                Points(nodes, shares.clip(floor), color=INK, size=2.6, label="Lanczos nodes"),
            ],
            Axis("eigenvalue", "linear"),
            Axis("share of eigenvalues", "log", (floor, 3)),
            readout=f"step {steps[-1]:,}",
            remarks=[] if usable.all() or (weights[~usable] == 0).all() else ["some not finite"],
        )
