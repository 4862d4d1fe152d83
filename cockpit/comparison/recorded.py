"""The settings that the logs of several runs record, as text, and those of them that differ."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from cockpit.comparison.run import Run
from cockpit.comparison.settings import canonical, distinct_text
from cockpit.instruments import Readings
from cockpit.text import one_line

Name = tuple[str, str]
"""Its section and its key. The user's own may be called like one of ours."""
History = list[tuple[int, Any]]

_OPTIMIZER, _RUN, _OWN, _VERSIONS = _SECTIONS = ("optimizer", "run", "own", "versions")
_LONGEST_HISTORY, _MOST_GROUPS, _LONGEST_CELL = 3, 4, 60
# The first batch after a resume may be an epoch's last.
_OF_ONE_STEP, _STEADY = ("batch_size", "accumulation"), 8
_OF_A_RUNNER = ("l2_reg", "num_epochs", "lr_schedule", "lr_sched_epochs", "lr_sched_factors")
UNKNOWN, NOT_GIVEN = "?", "-"


class _ByGroup(list[Any]):
    """A hyperparameter that is not the same in all groups."""


def differing_settings(sides: Sequence[Mapping[Run, Readings]]) -> dict[str, list[str]]:
    """By name, a cell for each side, which holds the seeds of one setting."""
    runs = [[_histories(run, readings) for run, readings in side.items()] for side in sides]
    every = [histories for side in runs for histories in side]
    _spell_out_groups(every)
    names = sorted(set().union(*every), key=_order)
    found: dict[str, list[str]] = {}
    for section, key in names:
        name = section, key
        values = [value for histories in every for _, value in histories.get(name, ())]
        # The user's own are not given. Of the others, a log may just be too old to know.
        absent = NOT_GIVEN if section == _OWN else UNKNOWN
        texts = [[_text(h[name], values) for h in side if name in h] for side in runs]
        cells = ["; ".join(dict.fromkeys(side)) or absent for side in texts]
        if len(set(cells) - {UNKNOWN}) > 1:
            title = f"{key} version" if section == _VERSIONS else key
            title += " (own)" if section == _OWN and title in found else ""
            found[title] = [one_line(cell, _LONGEST_CELL) for cell in cells]
    if found.get("optimized") == found.get("trainable"):
        found.pop("optimized", None)
    return found


def is_recorded(readings: Readings) -> bool:
    """Otherwise the settings are only what an older log's other records show."""
    return "versions" in readings.log.settings


def _order(name: Name) -> tuple[int, bool, str]:
    section, key = name
    return _SECTIONS.index(section), key != "optimizer", key


def _normalised(value: Any) -> Any:
    """With sorted keys, and 3 for 3.0, at any depth."""

    def number(text: str) -> float:
        return int(found) if (found := float(text)).is_integer() and abs(found) < 1e15 else found

    return json.loads(json.dumps(value, sort_keys=True), parse_float=number)


def _histories(run: Run, readings: Readings) -> dict[Name, History]:
    found: dict[Name, History] = {}
    for step, row in readings.log.settings_by_step.items():
        for name, value in _named(_normalised(row)):
            history = found.setdefault(name, [])
            if history and name[1] in _OF_ONE_STEP and step - history[-1][0] < _STEADY:
                step, _ = history.pop()
            if not history or canonical(history[-1][1]) != canonical(value):
                history.append((step, value))
    if run.hyperparameters:  # A result file says what was asked for, also where there is no log.
        found[_OPTIMIZER, "optimizer"] = [(0, run.name)]
        sections = {key: section for section, key in reversed(found)}
        for key, value in _normalised(dict(run.hyperparameters)).items():
            section = _RUN if key == "batch_size" else _OWN if key in _OF_A_RUNNER else _OPTIMIZER
            found[sections.get(key, section), key] = [(0, value)]
    if steps := readings.vital("loss").steps[-1:].tolist():
        found[_RUN, "last step"] = [(0, int(steps[0]))]
    return found


def _named(settings: Mapping[str, Any]) -> Iterator[tuple[Name, Any]]:
    for key, value in settings.items():
        if key in (_OWN, _VERSIONS) and isinstance(value, dict):
            yield from (((key, name), item) for name, item in _flat(value))
        elif key == "optimizers" and isinstance(value, list):
            yield from (((_OPTIMIZER, name), item) for name, item in _of_optimizers(value))
        else:
            yield (_RUN, key), value


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _of_optimizers(listed: list[Any]) -> Iterator[tuple[str, Any]]:
    optimizers = [each for each in listed if isinstance(each, dict)]
    if kinds := [str(each["kind"]) for each in optimizers if "kind" in each]:
        yield "optimizer", " and ".join(dict.fromkeys(kinds))
    lists = (each["groups"] for each in optimizers if isinstance(each.get("groups"), list))
    groups = [group for some in lists for group in some if isinstance(group, dict)]
    for key in {key: None for group in groups for key in group}:
        values = [group.get(key) for group in groups]
        if key != "parameters":
            yield key, values[0] if len(set(map(canonical, values))) == 1 else _ByGroup(values)
        elif all(type(count) is int for count in values):
            yield "optimized", sum(filter(None, values))


def _spell_out_groups(runs: Sequence[dict[Name, History]]) -> None:
    """Where the runs have the same groups and few of those differ, each gets a name of its own."""
    for name in {name: None for run in runs for name in run}:
        values = [value for run in runs for _, value in run.get(name, ())]
        if len(counts := {len(value) for value in values if isinstance(value, _ByGroup)}) != 1:
            continue
        groups = range(counts.pop())
        differing = [i for i in groups if len({canonical(_of_group(v, i)) for v in values}) > 1]
        for run in runs if len(differing) <= _MOST_GROUPS else ():
            history = run.pop(name, [])
            for i in differing if history else ():
                own = [(step, _of_group(value, i)) for step, value in history]
                changes = [b for a, b in pairwise(own) if canonical(a[1]) != canonical(b[1])]
                run[name[0], f"{name[1]}, group {i}"] = [own[0], *changes]


def _of_group(value: Any, place: int) -> Any:
    return value[place] if isinstance(value, _ByGroup) else value


def _text(history: History, others: Sequence[Any]) -> str:
    def text(value: Any) -> str:
        if value is None:
            return "none"
        if type(value) is int:
            return f"{value:,}"
        return distinct_text(value, [float(x) if type(x) is int else x for x in others])

    (_, first), *changes = history
    if len(history) > _LONGEST_HISTORY:
        return f"{text(first)} at first, {text(changes[-1][1])} at last"
    return ", ".join([text(first), *(f"{text(v)} from step {step:,}" for step, v in changes)])
