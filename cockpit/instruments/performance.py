"""Instruments on the vitals, and on the losses and accuracies that the user logs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cockpit.instruments.axis import Axis
from cockpit.instruments.charts import Chart, Milestones
from cockpit.instruments.findings import milestones
from cockpit.instruments.instrument import Instrument, SeriesInstrument
from cockpit.instruments.layers import layer_chart
from cockpit.instruments.marks import Dash, Mark
from cockpit.instruments.palette import ALARM, BLUE, GREEN, GREY, INK, ORANGE
from cockpit.instruments.readings import Readings
from cockpit.instruments.series import Series
from cockpit.instruments.spikes import spike_marks
from cockpit.log.vitals import RATE
from cockpit.text import typeset

_SPLITS: dict[str, tuple[str, str, Dash]] = {
    "train": (BLUE, "training", "solid"),
    "valid": (ORANGE, "validation", "dashed"),
    "test": (GREEN, "test", "dotted"),
}


class VitalGauge(SeriesInstrument):
    """One of the vitals at every step. `key` is the quantity that has it at tracked steps."""

    def __init__(self, vital: str, key: str, title: str, label: str = "", hint: str = "") -> None:
        super().__init__(key, title, label=label, hint=hint)
        self.vital = vital

    def has_data(self, run: Readings) -> bool:
        return self.vital in run.vital_keys or super().has_data(run)

    def series(self, run: Readings) -> Series:
        return run.vital(self.vital)

    def prepare(self, run: Readings) -> Chart:
        chart = super().prepare(run)
        marks = [*chart.marks, *spike_marks(run, self.series(run))]
        return replace(chart, marks=marks, milestones=_failure(run, self.vital))


GRADIENT_NORM = VitalGauge("grad_norm", "grad_norm", "Gradient norm", "‖g‖", "Track GradNorm.")


class LearningRateGauge(Instrument):
    """The learning rate of each parameter group."""

    title = "Learning rate"
    keys = ("learning_rate",)
    hint = "No optimizer was seen, as with updates by hand. Pass one, or log learning_rate."

    def has_data(self, run: Readings) -> bool:
        return bool(self._groups(run))

    def shown_keys(self, run: Readings) -> Sequence[str]:
        return list(self._groups(run).values())

    def prepare(self, run: Readings) -> Chart:
        groups = {f"group {n}": run.vital(key) for n, key in self._groups(run).items()}
        groups = {name: series for name, series in groups.items() if series}
        if not groups:
            raise self.unreadable()
        first = next(iter(groups.values()))
        rates = np.concatenate([series.values for series in groups.values()])
        # A warm-up or a cosine passes through tiny values, yet its shape is a linear one.
        is_staircase = len(np.unique(rates)) <= len(rates) / 3
        is_mostly_small = np.quantile(rates, 0.3) < rates.max() / 20
        axis = Axis(scale="auto" if is_staircase or is_mostly_small else "linear")
        if len(groups) == 1:
            return Chart(first.line(INK), run.step_axis, axis, readout=first.readout)
        chart = layer_chart(run, groups, axis, smooth=False)
        return replace(chart, readout=first.readout, step=first.steps[-1])

    def _groups(self, run: Readings) -> dict[int, str]:
        matches = filter(None, map(RATE.fullmatch, [*run.logged_keys, *run.vital_keys]))
        return dict(sorted((int(match[1] or 0), match[0]) for match in matches))


class LossGauge(VitalGauge):
    """The mini-batch loss, under the loss on each split, with spikes, checkpoints and findings."""

    def __init__(self) -> None:
        hint = "Track Loss, or log train_loss, valid_loss or test_loss."
        super().__init__("loss", "mini_batch_loss", "Loss", hint=hint)
        self.keys = (*self.keys, *(f"{split}_loss" for split in _SPLITS))

    def prepare(self, run: Readings) -> Chart:
        batches, splits = run.vital("loss"), _by_split(run, "loss")
        if not batches and not splits:
            raise self.unreadable()
        marks = batches.marks(GREY, "mini-batch") if batches else []
        named = [("mini-batch", batches), *((_SPLITS[split][1], s) for split, s in splits.items())]
        name, shown = next((name, series) for name, series in named if series)
        readout = f"{name} {shown.readout}"
        marks = [*marks, *_split_lines(splits), *spike_marks(run, batches)]
        marked = [*milestones(run), *_failure(run, "loss")]
        return Chart(marks, run.step_axis, readout=readout, step=shown.steps[-1], milestones=marked)


class AccuracyGauge(Instrument):
    """The accuracy on each split."""

    title = "Accuracy"
    keys = tuple(f"{split}_accuracy" for split in _SPLITS)
    hint = "Log train_accuracy, valid_accuracy or test_accuracy."

    def is_relevant(self, run: Readings) -> bool:
        """False for a regression, for which DeepOBS logs an accuracy of zero throughout."""
        return any(series.values.any() for series in _by_split(run, "accuracy").values())

    def prepare(self, run: Readings) -> Chart:
        if not (splits := _by_split(run, "accuracy")):
            raise self.unreadable()
        is_share = not any((np.abs(series.values) > 1).any() for series in splits.values())
        split = "valid" if "valid" in splits else list(splits)[-1]
        last = splits[split].values[-1]
        value = f"{last:.1%}" if is_share and np.isfinite(last) else typeset(last)
        return Chart(
            _split_lines(splits),
            run.step_axis,
            Axis(scale="linear", ticks="percent" if is_share else "number"),
            readout=f"{_SPLITS[split][1]} {value}",
            step=splits[split].steps[-1],
        )


def _failure(run: Readings, vital: str) -> list[Milestones]:
    """Mark where a vital stops being finite for good, since its curve looks sound up to there."""
    if (step := run.non_finite_since(vital)) is None:
        return []
    label = f"not finite since step {step:,}"
    return [Milestones(np.array([float(step)]), label, ALARM, "cross", across=True)]


def _by_split(run: Readings, measure: str) -> dict[str, Series]:
    return {split: series for split in _SPLITS if (series := run.series(f"{split}_{measure}"))}


def _split_lines(splits: dict[str, Series]) -> list[Mark]:
    return [mark for split, series in splits.items() for mark in series.line(*_SPLITS[split])]
