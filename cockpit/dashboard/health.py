"""The size of each layer's gradient and weights by step, as two heat maps and as a table."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from cockpit.dashboard.timeline import step_axis_with
from cockpit.dashboard.wire import Json, Window
from cockpit.diagnosis.thresholds import is_exploding, is_vanishing, scale_of_run
from cockpit.instruments import Axis, Chart, Instrument, NothingToShow, Points, Readings
from cockpit.instruments.layer_norms import LayerNorms, Layers
from cockpit.instruments.layers import (
    MAP_COLUMNS,
    layer_heatmap,
    shared_start,
)
from cockpit.instruments.marks import Array, Mark, Symbol
from cockpit.instruments.palette import ORANGE, RED
from cockpit.instruments.series import buckets
from cockpit.text import listed, one_line, typeset

Mask = NDArray[np.bool_]
_MARKED_COLUMNS, _MARKED_ROWS = 24, 24
_ALWAYS_LABELLED, _MOST_NAMED = 8, 5

_Verdict = tuple[str, Mask, str, Symbol]


class Health(Layers):
    """The layers of a whole run. A verdict needs its start, whichever steps are shown."""

    @cached_property
    def exploding(self) -> Mask:
        norms, is_found = self.gradients.norms, self._has_finding("lr_too_high")
        return is_exploding(norms, scale_of_run(norms), is_found) & ~np.isnan(norms)

    @cached_property
    def vanishing(self) -> Mask:
        """Twice in a row, since a layer may well start at zero."""
        norms, is_found = self.gradients.norms, self._has_finding("vanishing_gradients")
        is_low = is_vanishing(norms, scale_of_run(norms), is_found)
        twice, stays = is_low[1:] & is_low[:-1], np.zeros_like(is_low)
        stays[1:] |= twice
        stays[:-1] |= twice
        return stays

    def _has_finding(self, code: str) -> bool:
        return any(finding["code"] == code for finding in self._run.findings)


@dataclass
class LayerMap(Instrument):
    """A cell holds the largest norm of its steps. A mark stands for any of its steps."""

    stand_in: ClassVar[str]
    """The quantity that it can draw from a log without observations."""

    health: Health
    window: Window | None = None

    def has_data(self, run: Readings) -> bool:
        return bool(run.log.observations) or self.stand_in in run

    def _chart(self, run: Readings, table: LayerNorms, colors: Axis, *verdicts: _Verdict) -> Chart:
        shown = slice(None)
        if self.window is not None:
            first, last = np.searchsorted(table.steps, self.window)
            shown = slice(max(first - 1, 0), last + 1)
        steps, norms = table.steps[shown], table.norms[shown]
        starts = buckets(steps, MAP_COLUMNS, run.log_steps)
        gap = np.diff(steps).min() if len(steps) > 1 else 1
        marks: list[Mark] = [layer_heatmap(steps, starts, np.fmax.reduceat(norms, starts), gap)]
        # Where a norm is not finite, its colour says so, and only the start needs a mark.
        stays_broken = np.zeros(norms.shape, dtype=bool)
        stays_broken[1:] = np.isinf(norms[1:]) & np.isinf(norms[:-1])
        counts, remarks = [], []
        for name, mask, color, symbol in verdicts:
            if mask[shown].any():
                x, y = _marked(steps, mask[shown] & ~stays_broken, run.log_steps)
                marks.append(Points(x, y, color=color, symbol=symbol, size=6, label=name))
                marked = [table.layers[i] for i in np.flatnonzero(mask[shown].any(axis=0))]
                counts.append(f"{len(marked):,} {name}")
                if len(table.layers) > _ALWAYS_LABELLED:
                    remarks.append(f"{name}: {listed(marked, _MOST_NAMED)}")
        rows = Axis(limits=(len(table.layers) - 0.5, -0.5), names=_short(table.layers))
        unmarked = "none marked" if verdicts else f"until step {steps[-1]:,.0f}"
        readout = ", ".join(counts) or unmarked
        across = step_axis_with(run, steps)
        return Chart(
            marks, across, rows, color=colors, readout=readout, remarks=remarks, step=steps[-1]
        )


class GradientMap(LayerMap):
    name = "layers:gradient"
    title = "Gradient health"
    stand_in = "grad_norm"

    def prepare(self, run: Readings) -> Chart:
        if not (table := self.health.gradients).layers:
            raise NothingToShow("No data. Track GradNorm.")
        exploding: _Verdict = ("exploding", self.health.exploding, RED, "up")
        vanishing: _Verdict = ("vanishing", self.health.vanishing, ORANGE, "down")
        return self._chart(run, table, Axis("‖g‖", "log"), exploding, vanishing)


class WeightMap(LayerMap):
    name = "layers:weight"
    title = "Weight health"
    stand_in = "d2init"

    def prepare(self, run: Readings) -> Chart:
        if self.health.weights.layers:
            return self._chart(run, self.health.weights.relative(), Axis("‖θ‖ / its first value"))
        if not self.health.distances.layers:
            raise NothingToShow("No data. This log holds neither weight norms nor Distance.")
        chart = self._chart(run, self.health.distances, Axis("‖θ − θ₀‖", "log"))
        return replace(chart, readout="distance from start")


def layer_table(health: Health) -> Json:
    """Each layer's first and latest norms, and the steps at which it was marked."""
    gradients, weights = health.gradients, health.weights
    rows = []
    for layer in dict.fromkeys([*weights.layers, *gradients.layers]):
        marks = []
        if layer in gradients.layers:
            column = gradients.layers.index(layer)
            for name, mask in (("exploding", health.exploding), ("vanishing", health.vanishing)):
                if (steps := gradients.steps[mask[:, column]]).size:
                    span = {"first": int(steps[0]), "last": int(steps[-1]), "count": steps.size}
                    marks.append({"name": name, **span})
        norms = [*_ends(gradients, layer), *_ends(weights, layer)]
        rows.append({"layer": one_line(layer), "norms": norms, "marks": marks})
    # Weights are measured less often than gradients, so "latest" may be another step for each.
    until = [int(table.steps[-1]) if table.steps.size else None for table in (gradients, weights)]
    return {"rows": rows, "until": until}


def _ends(table: LayerNorms, layer: str) -> list[str]:
    norms = table.norms[:, table.layers.index(layer)] if layer in table.layers else np.empty(0)
    if not (norms := norms[~np.isnan(norms)]).size:
        return ["", ""]
    return [typeset(norm) if np.isfinite(norm) else "not finite" for norm in norms[[0, -1]]]


def _short(layers: tuple[str, ...]) -> tuple[str, ...]:
    is_worth_it = len(layers) > 1 and len(start := shared_start(layers)) > 9
    return tuple("…" + name.removeprefix(start) for name in layers) if is_worth_it else layers


def _marked(steps: Array, mask: Mask, log_steps: bool) -> tuple[Array, Array]:
    """Each layer's first mark, and the first in each cell of a grid that has room for symbols."""
    positions = np.sign(steps) * np.log1p(np.abs(steps)) if log_steps else steps
    stretches = np.floor((positions - positions[0]) / (np.ptp(positions) or 1) * _MARKED_COLUMNS)
    rows, layers = np.nonzero(mask)
    _, starts, places = np.unique(layers, return_index=True, return_inverse=True)
    bands = places * _MARKED_ROWS // max(len(starts), 1)
    firsts = np.unique(stretches[rows] * _MARKED_ROWS + bands, return_index=True)[1]
    firsts = np.union1d(firsts, starts)
    return steps[rows[firsts]], layers[firsts].astype(float)
