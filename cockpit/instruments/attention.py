"""Instruments on the largest attention logit: of the whole model, and by layer."""

from dataclasses import replace

import numpy as np

from cockpit.diagnosis.thresholds import RISKY_LOGIT
from cockpit.instruments.axis import Axis
from cockpit.instruments.charts import Chart
from cockpit.instruments.instrument import Instrument
from cockpit.instruments.layers import keyed_stretches, layer_chart, named_series
from cockpit.instruments.marks import Heatmap, Rule
from cockpit.instruments.palette import PURPLE
from cockpit.instruments.readings import Readings
from cockpit.instruments.series import Series
from cockpit.text import one_line, typeset

_LONGEST_NAME = 24
_AXIS = Axis("logit")


class AttentionGauge(Instrument):
    """The largest logit over all layers. The readout names the layer that has it."""

    title = "Largest attention logit"
    keys = ("attention_logits",)
    hint = "Track AttentionLogits."

    def prepare(self, run: Readings) -> Chart:
        if not (layers := named_series(run, keyed_stretches(run, self.keys[0], _numbers))):
            raise self.unreadable("a number for each layer")
        overall = _largest(layers)
        now = {n: s.values[-1] for n, s in layers.items() if s.steps[-1] == overall.steps[-1]}
        name = list(now)[np.argmax(list(now.values()))]
        chart = self._chart(run, layers, overall)
        has_lines = not any(isinstance(mark, Heatmap) for mark in chart.marks)
        # Far below the line, it would flatten the curves.
        if has_lines and (overall.values > RISKY_LOGIT / 10).any():
            chart.marks = (Rule(RISKY_LOGIT, label="risk of divergence"), *chart.marks)
        return replace(chart, readout=f"{typeset(now[name])} in {one_line(name, _LONGEST_NAME)}")

    def _chart(self, run: Readings, layers: dict[str, Series], overall: Series) -> Chart:
        return Chart(overall.line(PURPLE), run.step_axis, _AXIS)


class AttentionByLayerGauge(AttentionGauge):
    name = "layers:attention"
    title = "Attention logits"

    def _chart(self, run: Readings, layers: dict[str, Series], overall: Series) -> Chart:
        return layer_chart(run, layers, _AXIS, smooth=False)


def _numbers(layers: object) -> dict[str, float]:
    pairs = layers.items() if isinstance(layers, dict) else ()
    return {str(name): logit for name, logit in pairs if isinstance(logit, int | float)}


def _largest(layers: dict[str, Series]) -> Series:
    every = list(layers.values())
    steps, places = np.unique(np.concatenate([s.steps for s in every]), return_inverse=True)
    values = np.full(len(steps), -np.inf)
    np.maximum.at(values, places, np.concatenate([series.values for series in every]))
    exact, unknown = np.zeros(len(steps), dtype=bool), np.full(len(steps), np.nan)
    return Series(steps, values, exact, unknown, every[0].log_steps)
