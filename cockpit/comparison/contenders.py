"""The settings of a picture, each with its style and with the readings of its seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from cockpit.comparison.discovery import warn
from cockpit.comparison.run import Run
from cockpit.comparison.settings import Setting
from cockpit.instruments import Line, Readings
from cockpit.instruments.marks import Array, Dash
from cockpit.instruments.palette import CYCLE
from cockpit.log import Log, LogError, read_log

# Dashes repeat the difference between the colours that some readers see as alike.
_DASHES: tuple[Dash, ...] = ("solid", "solid", "dashed", "dotted", "dashed", "dotted")
_DASHES += ("dashed", "dotted", "solid", "dashed", "solid", "solid")


@dataclass(frozen=True, eq=False)
class Contender:
    """A setting in a picture. `readings` are empty for a run without a log."""

    setting: Setting
    readings: dict[Run, Readings]
    color: str
    dash: Dash

    def line(self, x: Array, y: Array, label: str = "") -> Line:
        return Line(x, y, color=self.color, dash=self.dash, label=label)

    @property
    def legend_key(self) -> Line:
        seeds, diverged = len(self.setting.runs), self.setting.diverged
        if seeds == 1:
            note = " (diverged)" if diverged else ""
        else:
            note = f" ({seeds} seeds" + (f", {diverged} diverged)" if diverged else ")")
        return self.line(np.empty(0), np.empty(0), self.setting.label + note)


def styled(settings: Sequence[Setting], read: Callable[[Run], Readings]) -> list[Contender]:
    """Read the runs of the first settings, as many as there are styles to tell them apart."""
    return [
        Contender(setting, {run: read(run) for run in setting.runs}, color, dash)
        for setting, color, dash in zip(settings, cycle(CYCLE), _DASHES, strict=False)
    ]


def log_of(run: Run) -> Log:
    if run.log is not None:
        return run.log
    try:
        return Log() if run.log_file is None else read_log(run.log_file)
    except LogError as error:  # The result file still has the losses.
        warn(f"left out: {error}")
        return Log()
