"""The base of all instruments, and the instrument for a plain series."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from cockpit.instruments.axis import Axis, Scale
from cockpit.instruments.charts import Chart, Panel
from cockpit.instruments.marks import Mark, Rule
from cockpit.instruments.palette import BLUE
from cockpit.instruments.readings import Readings, Reduction
from cockpit.instruments.series import Series
from cockpit.text import as_of


class NothingToShow(Exception):
    """Raised by `Instrument.prepare`, with the sentence to show in place of a chart."""


class Instrument(ABC):
    """Turns some keys of a log into a chart. It prepares data, and draws nothing.

    Attributes:
        title: Stands above the chart.
        keys: The log keys that it shows. Their notes become remarks, and with none of them in
            the log `prepare` is not called.
        hint: Tells how to get those keys into the log.
    """

    title: str = ""
    keys: Sequence[str] = ()
    hint: str = ""

    @abstractmethod
    def prepare(self, run: Readings) -> Chart | Sequence[Chart]:
        """One chart, or several to stand side by side."""

    def shown_keys(self, run: Readings) -> Sequence[str]:
        """The keys whose notes apply to the picture."""
        return self.keys

    def has_data(self, run: Readings) -> bool:
        """Whether the log holds what it shows."""
        return any(key in run for key in self.keys)

    def panel(self, run: Readings) -> Panel:
        """The prepared charts, or the reason why there are none."""
        title = self.title or type(self).__name__
        if self.keys and not self.has_data(run):
            return Panel(title, message=self._why_absent(run))
        watched, ends = run.watched()
        try:
            with np.errstate(all="ignore"):
                prepared = self.prepare(watched)
            charts = (prepared,) if isinstance(prepared, Chart) else tuple(prepared or ())
            if not charts or not all(isinstance(chart, Chart) for chart in charts):
                raise TypeError("prepare() must return a Chart or a list of them")
        except NothingToShow as reason:
            return Panel(title, message=str(reason))
        except Exception as error:  # One instrument must cost neither the others nor the training.
            return Panel(title, message=f"Failed with {type(error).__name__}: {error}")
        remarks = [remark for key in self.shown_keys(run) for remark in run.remarks(key)]
        remarks += [remark for chart in charts for remark in chart.remarks]
        readout, ages = _dated(run, charts, ends)
        return Panel(title, charts, readout=readout, remarks=tuple(dict.fromkeys(ages + remarks)))

    def unreadable(self, expected: str = "one number per step") -> NothingToShow:
        """The error to raise where the keys are in the log, but not in the shape they should be."""
        return NothingToShow(f"Expected {expected} under {', '.join(self.keys)}.")

    def _why_absent(self, run: Readings) -> str:
        for key in self.keys:
            if reason := run.skip_reason(key):
                return f"Skipped: {reason}"
        if later := [step for key in self.keys if (step := run.first_step(key)) is not None]:
            return f"First measured at step {min(later):,}."
        since = f" from step {run.discard:,} on" if run.discard else ""
        return f"No data{since}. {self.hint or f'Track or log {self.keys[0]}.'}"


def _dated(run: Readings, charts: Sequence[Chart], ends: dict[str, int]) -> tuple[str, list[str]]:
    """The readout, with its step unless it is recent. Where that step is not clear, remarks.

    Args:
        ends: The last step of each key that the charts were made from.
    """
    chart = next((chart for chart in charts if chart.readout), charts[0])
    if not chart.readout and all(chart.x.label == run.step_axis.label for chart in charts):
        return "", []  # A history shows where it ends.
    steps = set(ends.values()) if chart.step is None else {chart.step}
    if len(steps) != 1:
        old = [f"{key} {as_of(step)}" for key, step in ends.items() if not run.is_recent(step)]
        return chart.readout, old
    (step,) = steps
    if run.is_recent(step) or chart.readout.endswith(f"step {step:,.0f}"):
        return chart.readout, []
    return f"{chart.readout} {as_of(step)}".lstrip(), []


class SeriesInstrument(Instrument):
    """One key against the step, as points and a moving average.

    Args:
        reduce: Turns the array that was logged at a step into a number.
        reference: A height at which to draw a line, and its label.
    """

    def __init__(
        self,
        key: str,
        title: str = "",
        *,
        label: str = "",
        scale: Scale = "auto",
        reduce: Reduction | None = None,
        reference: tuple[float, str] | None = None,
        color: str = BLUE,
        hint: str = "",
    ) -> None:
        self.keys, self.title, self.hint = (key,), title or key, hint
        self.axis, self.reduce = Axis(label, scale), reduce
        self.reference, self.color = reference, color

    def series(self, run: Readings) -> Series:
        return run.series(self.keys[0], self.reduce)

    def prepare(self, run: Readings) -> Chart:
        series = self.series(run)
        if not series:
            raise self.unreadable()
        marks: list[Mark] = series.marks(self.color)
        if self.reference is not None:
            marks.insert(0, Rule(self.reference[0], label=self.reference[1]))
        return Chart(marks, run.step_axis, self.axis, readout=series.readout)
