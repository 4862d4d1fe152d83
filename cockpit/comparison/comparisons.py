"""The comparison of the runs on one problem, and its final results as text and as CSV."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cockpit.comparison.differences import Differences, differences
from cockpit.comparison.discovery import find_runs
from cockpit.comparison.overlays import Contender, log_of, styled
from cockpit.comparison.results_table import (
    SPREAD,
    TITLES,
    ages_text,
    criterion,
    has_spread,
    old_results,
    result_cells,
    result_keys,
    winners,
)
from cockpit.comparison.run import ACCURACIES, LOSSES, Run
from cockpit.comparison.screen import comparison_screen
from cockpit.comparison.settings import (
    Selection,
    Setting,
    by_name,
    group_into_settings,
    overview,
    select,
)
from cockpit.display.files import save_screen
from cockpit.instruments import Readings, Screen
from cockpit.instruments.charts import Table
from cockpit.log.export import write_table
from cockpit.log.paths import StrPath
from cockpit.text import printable, table


@dataclass(frozen=True, eq=False)
class Comparison:
    """The runs on one problem. Printing it gives the final results, and what differs.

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
        return "\n\n".join([_format_table(self), *map(_as_text, self.differences.tables)])

    @property
    def chosen(self) -> tuple[Setting, ...]:
        """The best setting of each optimizer on validation data, the best optimizer first."""
        return self.selection.chosen

    @cached_property
    def differences(self) -> Differences:
        """The settings that differ, and how each shown setting parts from the first."""
        return differences(self._contenders)

    @cached_property
    def _contenders(self) -> list[Contender]:
        """Only now are runners' logs read."""
        return styled(self.shown, lambda run: Readings(log_of(run)))

    def screen(self, show_log_iter: bool = False, discard: int | None = None) -> Screen:
        """What differs and the overlaid instruments, as data for a back end."""
        logs = {run: r.log for c in self._contenders for run, r in c.readings.items()}
        contenders = styled(self.shown, lambda run: Readings(logs[run], discard, show_log_iter))
        return comparison_screen(
            self.problem, self.settings, self.shown, self.selection, contenders, self.differences
        )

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
    found = find_runs([paths] if isinstance(paths, str | os.PathLike) else paths)
    return [_compared(name, runs, by, every_setting) for name, runs in by_problem(found).items()]


def by_problem(runs: Iterable[Run]) -> dict[str, list[Run]]:
    problems: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        problems[run.problem].append(run)
    if len(problems) == 2 and "" in problems:
        # Logs do not name their problem, but there is only one that they can be meant for.
        logs = problems.pop("")
        next(iter(problems.values())).extend(logs)
    return dict(problems)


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


def _format_table(comparison: Comparison) -> str:
    """A row for each setting on show, between a headline and notes on how they were chosen."""
    shown = comparison.shown
    keys, starred = result_keys(shown), winners(comparison.settings, comparison.selection)
    rows = [[s.label + (" *" if s in starred else ""), *result_cells(s, keys)] for s in shown]
    notes = [SPREAD] if has_spread(shown) else []
    if starred:
        notes.append(f"* {criterion(comparison.selection)}")
    notes += comparison.selection.caveats
    notes += [note for setting in shown for note in _old_values(setting, keys)]
    headline = ": ".join(filter(None, [comparison.problem, overview(comparison.settings)]))
    results = table([["Run", "Seeds", *(TITLES[key] for key in keys)], *rows], widest=48)
    blocks = [printable(headline), results, "\n".join(map(printable, notes))]
    return "\n\n".join(filter(None, blocks))


def _as_text(found: Table) -> str:
    rows = [found.columns, *found.rows] if found.rows else []
    lines = table(rows, right=range(1, found.numeric + 1), widest=80).splitlines()
    return "\n".join([found.title, *(f"  {printable(line)}" for line in (*lines, *found.notes))])


def _old_values(setting: Setting, keys: list[str]) -> list[str]:
    """A note on the values that a log last had well before its end."""
    logs = [run.log for run in setting.runs if run.log is not None and not run.diverged]
    ages = ages_text([old_results(Readings(log)) for log in logs], keys)
    return [f"{setting.label}: {ages}."] if ages else []


def write_csv(comparisons: Iterable[Comparison], file: str | Path) -> Path:
    """A row for every setting, shown or not, with unrounded means and standard deviations."""
    pairs = [(comparison, setting) for comparison in comparisons for setting in comparison.settings]
    keys = [
        k for k in ("mini_batch_loss", *LOSSES, *ACCURACIES) if any(s.finals(k) for _, s in pairs)
    ]
    names = list(dict.fromkeys(name for _, setting in pairs for name in setting.hyperparameters))
    titles = ["problem", "name", "chosen", "seeds", "diverged", *(f"setting/{n}" for n in names)]
    titles += [f"{key}{end}" for key in keys for end in ("", ":std")]
    rows = [
        [
            *(c.problem, setting.name, setting in c.chosen, len(setting.runs), setting.diverged),
            *(setting.hyperparameters.get(name) for name in names),
            *(value for key in keys for value in (setting.mean(key), setting.deviation(key))),
        ]
        for c, setting in pairs
    ]
    return write_table(Path(file), titles, rows)
