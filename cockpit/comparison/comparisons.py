"""The comparison of the runs on one problem."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from cockpit.comparison.discovery import find_runs
from cockpit.comparison.run import Run
from cockpit.comparison.screen import comparison_screen
from cockpit.comparison.selection import Selection, select
from cockpit.comparison.settings import Setting, by_name, group_into_settings
from cockpit.comparison.table import format_table
from cockpit.display.files import save_screen
from cockpit.instruments import Screen

StrPath = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Comparison:
    """The runs on one problem. Printing it gives the table of final results.

    Attributes:
        problem: Empty for mere logs.
        settings: All that were found.
        shown: Those in the table and the picture, with the chosen ones first.
    """

    problem: str
    settings: tuple[Setting, ...]
    shown: tuple[Setting, ...]
    selection: Selection

    def __str__(self) -> str:
        return format_table(self)

    @property
    def chosen(self) -> tuple[Setting, ...]:
        """The best setting of each optimizer on validation data, the best optimizer first."""
        return self.selection.chosen

    def screen(self, show_log_iter: bool = False, discard: int | None = None) -> Screen:
        """The overlaid instruments, as data for a back end. Only now are runners' logs read."""
        return comparison_screen(self, show_log_iter, discard)

    def save(self, file: StrPath, show_log_iter: bool = False, discard: int | None = None) -> Path:
        """Write the overlaid instruments as PNG, PDF or SVG, going by the suffix."""
        return save_screen(self.screen(show_log_iter, discard), file)


def compare(
    paths: StrPath | Iterable[StrPath], *, by: str | None = None, every_setting: bool = False
) -> list[Comparison]:
    """A comparison for each problem among the logs, result files and folders in `paths`.

    Args:
        by: "accuracy" or "loss": the final validation value that chooses each optimizer's
            setting. By default the accuracy, where there is one.
        every_setting: Show the settings that lost too. Otherwise they are shown only if their
            own folder or file is named, or if there is no other optimizer to compare with.
    """
    problems: dict[str, list[Run]] = defaultdict(list)
    for run in find_runs([paths] if isinstance(paths, str | os.PathLike) else paths):
        problems[run.problem].append(run)
    if len(problems) == 2 and "" in problems:
        # Logs do not name their problem, but there is only one that they can be meant for.
        logs = problems.pop("")
        next(iter(problems.values())).extend(logs)
    return [_compared(name, runs, by, every_setting) for name, runs in problems.items()]


def _compared(problem: str, runs: list[Run], by: str | None, every_setting: bool) -> Comparison:
    settings = group_into_settings(runs)
    selection = select(settings, by)
    decided = {setting.name for setting in selection.chosen}
    show_all = every_setting or len(by_name(settings)) == 1
    others = [
        setting
        for setting in settings
        if setting not in selection.chosen
        and (show_all or setting.name not in decided or any(r.is_named for r in setting.runs))
    ]
    return Comparison(problem, tuple(settings), (*selection.chosen, *others), selection)
