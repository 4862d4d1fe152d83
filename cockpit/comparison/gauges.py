"""The numbers by step that runs are compared in."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import numpy as np

from cockpit.instruments import Readings, Series, SeriesInstrument, curvature, noise, total_norm
from cockpit.instruments.layer_norms import LayerNorms, Layers
from cockpit.instruments.performance import VitalGauge
from cockpit.instruments.screens import unclaimed_instruments

_MOST_OF_THE_USERS = 8

MINI_BATCH_LOSS = VitalGauge("loss", "mini_batch_loss", "Mini-batch loss")
LEARNING_RATE = VitalGauge("learning_rate", "learning_rate", "Learning rate")
ALPHA = SeriesInstrument("alpha", "Alpha")
DISTANCE = SeriesInstrument("d2init", "Distance from start", label="‖θ − θ₀‖", reduce=total_norm)
UPDATE_SIZE = SeriesInstrument("update_size", "Update size", label="‖u‖", reduce=total_norm)
NOISE = (
    SeriesInstrument("norm_test", "Norm test", label="noise / ‖g‖"),
    SeriesInstrument("inner_product_test", "Inner product test", label="noise / ‖g‖"),
    SeriesInstrument("orthogonality_test", "Orthogonality test", label="noise / ‖g‖"),
    *(noise.NOISE_SCALE, noise.MEAN_GSNR, noise.CABS, noise.EARLY_STOPPING),
)
CURVATURE = (
    *(curvature.TOP_EIGENVALUE, curvature.TRACE),
    SeriesInstrument("tic_diag", "TIC (diagonal)"),
    SeriesInstrument("tic_trace", "TIC (trace)"),
    *(curvature.BATCH_SHARPNESS, curvature.STABILITY),
)

WEIGHTS, GRADIENTS = "Weight norm", "Gradient norm"
_LAYER_NORMS: WeakKeyDictionary[Readings, dict[str, LayerNorms]] = WeakKeyDictionary()


def layer_norms(run: Readings, kind: str) -> LayerNorms:
    """`WEIGHTS` or `GRADIENTS`. They are gathered once for each run."""
    if run not in _LAYER_NORMS:
        layers = Layers(run)
        weights = layers.weights if layers.weights.layers else layers.tracked_weights
        _LAYER_NORMS[run] = {WEIGHTS: weights, GRADIENTS: layers.gradients}
    return _LAYER_NORMS[run][kind]


class LayerGauge(SeriesInstrument):
    """The norm of one layer's weights or gradient, or else of all that train."""

    def __init__(self, kind: str, layer: str | None = None) -> None:
        title = kind if layer is None else f"{kind} of {'layer ' * layer.isdigit()}{layer}"
        super().__init__(title, label="‖θ‖" if kind == WEIGHTS else "‖g‖")
        self.kind, self.layer = kind, layer

    def series(self, run: Readings) -> Series:
        table = layer_norms(run, self.kind)
        norms = table.norms
        if self.layer is not None:
            norms = norms[:, [i for i, name in enumerate(table.layers) if name == self.layer]]
        first, last = (steps[0], steps[-1]) if (steps := run.steps) else (-np.inf, np.inf)
        shown = ~np.isnan(norms).all(axis=1) & (table.steps >= first) & (table.steps <= last)
        values = np.hypot.reduce(np.where(np.isnan(norms), 0, norms)[shown], axis=1)
        exact, no_error = np.zeros(len(values), dtype=bool), np.full(len(values), np.nan)
        return Series(table.steps[shown], values, exact, no_error, run.log_steps)


WEIGHT_NORM = LayerGauge(WEIGHTS)


def users_own(runs: Iterable[Readings]) -> list[SeriesInstrument]:
    found = {
        instrument.title: instrument
        for run in runs
        for instrument in unclaimed_instruments(run)
        if isinstance(instrument, SeriesInstrument)
    }
    return list(found.values())[:_MOST_OF_THE_USERS]
