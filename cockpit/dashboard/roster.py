"""The runs of a folder as `cockpit compare` names, groups and ranks them."""

import glob
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from cockpit.comparison import Run, Setting
from cockpit.comparison import results_table as table
from cockpit.comparison.comparisons import by_problem
from cockpit.comparison.discovery import SUPERSEDED, name_by_path, name_by_version
from cockpit.comparison.run import ResultError, read_result
from cockpit.comparison.run_folders import run_of_path
from cockpit.comparison.settings import described, group_seeds, rank, select
from cockpit.dashboard.wire import LONGEST_TEXT, Json
from cockpit.log import log_stem
from cockpit.log.paths import run_name, stamp
from cockpit.text import counted, one_line


class Outcome(NamedTuple):
    """How a log ends so far, or the `trouble` that keeps it from being read."""

    final: Mapping[str, float] = {}
    diverged: bool = False
    step: int | None = None
    old: Mapping[str, float] = {}
    trouble: str = ""


class Roster:
    """The settings of a folder. Unfinished and superseded runs have their own, and never win.

    Args:
        logs: By the catalogue's name.
        results: The result file of each log that has one, or None where it may not be read.

    Attributes:
        settings: Their runs have final values only where a result file gave them.
        names: The catalogue's name of each run.
        without_result: The names of the runs whose final values only their log can tell.
    """

    def __init__(self, logs: Mapping[str, Path], results: Mapping[str, Path | None]) -> None:
        found = {name: _run(file, results.get(name)) for name, file in logs.items()}
        plain = [name for name, run in found.items() if not run.problem]
        found |= zip(plain, name_by_path([found[name] for name in plain]), strict=True)
        finished = [name for name, run in found.items() if run.by_epoch]
        with suppress(OSError):  # A result file has just gone, so the next scan asks again.
            found |= zip(finished, name_by_version([found[n] for n in finished]), strict=True)
        self.without_result = [name for name, run in found.items() if not run.by_epoch]
        remarks = {logs[n]: "unfinished" for n in found if found[n].problem and n not in results}
        remarks |= {logs[n]: "" for n in plain if SUPERSEDED.fullmatch(log_stem(logs[n]))}

        self._ranked: dict[str, list[Setting]] = {}
        self.settings: list[Setting] = []
        problems = by_problem(found.values())
        for problem, runs in problems.items():
            ranked, older = group_seeds([run for run in runs if run.log_file not in remarks])
            apart, _ = group_seeds([run for run in runs if run.log_file in remarks])
            repeats = [Setting((run,)) for run in older]
            # A folder's name holds less than a result file, so it has no say in their names.
            others = described(apart, [*ranked, *apart]) + described(repeats, [*ranked, *repeats])
            others = [_remarked(s, remarks.get(_log(s.runs[0]), "older")) for s in others]
            ranked = described(ranked, ranked)
            if len(problems) > 1:
                ranked, others = _prefixed(ranked, problem), _prefixed(others, problem)
            self._ranked[problem] = ranked
            self.settings += [*ranked, *others]
        by_file = {file: name for name, file in logs.items()}
        self.names = {run: by_file[_log(run)] for s in self.settings for run in s.runs}
        self._setting_of = {self.names[run]: s for s in self.settings for run in s.runs}
        self.labels = self._labels()

    def setting_of(self, name: str | None) -> Setting | None:
        return self._setting_of.get(name or "")

    def rivals(self, settings: Sequence[Setting]) -> list[Setting]:
        """The ranked settings of the problem of `settings`. Several problems have none."""
        problems = {setting.runs[0].problem for setting in settings} - {""}
        return self._ranked[problems.pop()] if len(problems) == 1 else []

    def standings(self, outcomes: Mapping[str, Outcome]) -> Json:
        """The table of the view "compare", the best first. None is marked while a log is unread."""
        unread = sum(name not in outcomes for name in self.without_result)
        now = {setting: self._completed(setting, outcomes) for setting in self.settings}
        order: list[Setting] = []
        badges: dict[Setting, str] = {}
        notes = []
        for ranked in self._ranked.values():
            settings = [now[setting] for setting in ranked]
            selection = select(settings)
            # Where nothing tells them apart, the first is not the best.
            ranks = {setting: rank(setting, selection.key) for setting in settings}
            best = selection.chosen[:1] if len(set(ranks.values())) > 1 else ()
            order += dict.fromkeys([*selection.chosen, *sorted(settings, key=ranks.__getitem__)])
            if not unread:
                marked = {s: f"best {s.name}" for s in table.winners(settings, selection)}
                marked |= {setting: "best" for setting in best if setting.finals(selection.key)}
                notes += [table.criterion(selection)] * bool(marked) + list(selection.caveats)
                badges |= marked
        notes += [table.SPREAD] * table.has_spread(list(now.values()))
        notes += [f"{counted(unread, 'log')} still to be read."] * bool(unread)
        keys = table.result_keys(list(now.values()))
        originals = {completed: setting for setting, completed in now.items()}
        rows = []
        for setting in dict.fromkeys([*order, *now.values()]):
            names = [self.names[run] for run in originals[setting].runs]
            known = [outcomes[name] for name in names if name in outcomes]
            steps = [outcome.step for outcome in known if outcome.step is not None]
            cells = [*table.result_cells(setting, keys), f"{min(steps):,}" if steps else ""]
            rows.append(
                {
                    "runs": names,
                    "label": one_line(setting.label),
                    "badge": one_line(badges.get(setting, "")),
                    "ages": table.ages_text([o.old for o in known if not o.diverged], keys),
                    "cells": cells if self.without_result else cells[:-1],
                    "trouble": next((outcome.trouble for outcome in known if outcome.trouble), ""),
                }
            )
        step = ["Step"] * bool(self.without_result)
        return {
            "columns": ["Seeds", *(table.TITLES[key] for key in keys), *step],
            "rows": rows,
            "notes": [one_line(note, LONGEST_TEXT) for note in dict.fromkeys(notes)],
        }

    def _completed(self, setting: Setting, outcomes: Mapping[str, Outcome]) -> Setting:
        ends = {run: outcomes.get(self.names[run]) for run in setting.runs}
        runs = (replace(r, final=e.final, diverged=e.diverged) if e else r for r, e in ends.items())
        return replace(setting, runs=tuple(runs))

    def _labels(self) -> dict[str, str]:
        """What the page calls each run, by its name. Where two are alike, that name follows."""
        labels = {self.names[run]: _with_seed(s, run) for s in self.settings for run in s.runs}
        uses = Counter(labels.values())
        return {n: one_line(x if uses[x] == 1 else f"{x} ({n})") for n, x in labels.items()}


def title_of(log: Path | None) -> str:
    """Says which run a log is, where no other stands beside it."""
    if log is None:
        return run_name(log)
    log = log.absolute()
    if run := run_of_path(log):
        setting = ", ".join(f"{name}={value}" for name, value in run.hyperparameters.items())
        return one_line(f"{run.problem} {run.name} seed {run.seed}: {setting}")
    # With a folder for each run, all logs may have one name.
    has_twin = any(twin != log for twin in log.parent.parent.glob(f"*/{glob.escape(log.name)}"))
    return one_line(f"{log.parent.name}/{log_stem(log)}" if has_twin else log_stem(log))


def _run(log: Path, result: Path | None) -> Run:
    if result is not None:
        with suppress(ResultError, OSError):  # The log has the final values too.
            return replace(_result(result, stamp(result.stat())), log_file=log)
    return run_of_path(log) or Run(log, log_stem(log), {}, log_file=log)


@lru_cache(maxsize=2**12)
def _result(file: Path, _stamp: object) -> Run:
    """Read again only once it has changed."""
    return read_result(file)


def _log(run: Run) -> Path:
    assert run.log_file is not None
    return run.log_file


def _with_seed(setting: Setting, run: Run) -> str:
    return setting.label if run.seed is None else f"{setting.label}, seed {run.seed}"


def _remarked(setting: Setting, remark: str) -> Setting:
    description = f"{setting.description} ({remark})".lstrip()
    return replace(setting, description=description) if remark else setting


def _prefixed(settings: Sequence[Setting], problem: str) -> list[Setting]:
    return [
        replace(s, runs=tuple(replace(r, name=f"{problem} {r.name}".lstrip()) for r in s.runs))
        for s in settings
    ]
