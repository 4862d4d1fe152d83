"""Runs that differ only in their seed, and each optimizer's best setting on validation data."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from cockpit.arguments import one_of
from cockpit.comparison.discovery import distinguishing_names, warn
from cockpit.comparison.run import Run
from cockpit.text import counted

_RATE_NAMES = ("lr", "learning_rate")
OF_THE_RUN = ("l2_reg", "batch_size", "num_epochs")
_LONGEST_LIST = 24


@dataclass(frozen=True, eq=False)
class Setting:
    """One optimizer with one choice of hyperparameters, on one or more seeds.

    Attributes:
        description: The hyperparameters that tell it from the others, such as "lr=0.1".
    """

    runs: tuple[Run, ...]
    description: str = ""

    @property
    def name(self) -> str:
        return self.runs[0].name

    @property
    def label(self) -> str:
        return f"{self.name} {self.description}".rstrip()

    @property
    def hyperparameters(self) -> Mapping[str, Any]:
        return self.runs[0].hyperparameters

    @property
    def learning_rate(self) -> float | None:
        rates = (self.hyperparameters.get(name) for name in _RATE_NAMES)
        return next((r for r in rates if isinstance(r, int | float) and 0 < r < 1e100), None)

    @property
    def diverged(self) -> int:
        return sum(run.diverged for run in self.runs)

    def finals(self, key: str) -> list[float]:
        """The final value of `key`, such as "test_loss", for each seed that did not diverge."""
        return [run.final[key] for run in self.runs if not run.diverged and key in run.final]

    def mean(self, key: str) -> float | None:
        with np.errstate(all="ignore"):
            return float(np.mean(finals)) if (finals := self.finals(key)) else None

    def deviation(self, key: str) -> float | None:
        """The sample standard deviation over the seeds, which takes two."""
        with np.errstate(all="ignore"):
            return float(np.std(finals, ddof=1)) if len(finals := self.finals(key)) > 1 else None


def group_into_settings(runs: Sequence[Run]) -> list[Setting]:
    """The settings of one problem, by optimizer and then by their values."""
    settings, repeats = group_seeds(runs)
    if repeats:
        count = counted(len(repeats), "older run")
        warn(f"left out: {count} of a seed that was run again, such as {repeats[0].source}")
    return described(settings, settings)


def group_seeds(runs: Sequence[Run]) -> tuple[list[Setting], list[Run]]:
    """The settings, not yet described, and the older runs of seeds that were run again."""
    seeds: dict[tuple[str, str], dict[object, Run]] = defaultdict(dict)
    runs, repeats = _told_apart_by_tree(runs), []
    # The names of result files end in their time, so the newest comes last.
    for run in sorted(runs, key=lambda run: run.source.name):
        seen, seed = seeds[_identity(run)], run.seed if run.by_epoch else run.source
        if seed in seen:
            repeats.append(seen[seed])
        seen[seed] = run
    names = list(dict.fromkeys(run.name for run in runs))
    settings = [
        Setting(tuple(sorted(s.values(), key=lambda run: run.seed or 0))) for s in seeds.values()
    ]
    settings.sort(key=lambda setting: (names.index(setting.name), _value_order(setting)))
    return settings, repeats


def described(settings: Sequence[Setting], everyone: Sequence[Setting]) -> list[Setting]:
    """By the learning rate, what the optimizer was tuned in, and where the runs are not alike."""

    @cache
    def choices(name: str, optimizer: str | None) -> list[Any]:
        peers = (s for s in everyone if s.hyperparameters and optimizer in (None, s.name))
        values = (peer.hyperparameters.get(name) for peer in peers)
        return list({canonical(value): value for value in values}.values())

    def description(setting: Setting) -> str:
        parts = []
        for name, value in setting.hyperparameters.items():
            is_shared = name in OF_THE_RUN or name.startswith("lr_sched")
            values = choices(name, None if is_shared else setting.name)
            if name in _RATE_NAMES or len(values) > 1:
                parts.append(f"{name}={distinct_text(value, values)}")
        return ", ".join(parts)

    return [replace(setting, description=description(setting)) for setting in settings]


def by_name(settings: Sequence[Setting]) -> dict[str, list[Setting]]:
    """The settings of each optimizer."""
    found = defaultdict(list)
    for setting in settings:
        found[setting.name].append(setting)
    return dict(found)


def _identity(run: Run) -> tuple[str, str]:
    return run.name, canonical(run.hyperparameters)


def canonical(value: Any) -> str:
    """The same text for 0 and 0.0, and for any order of keys."""
    return json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)


def _told_apart_by_tree(runs: Sequence[Run]) -> list[Run]:
    """The same run in two trees is a before and an after, so each tree keeps its own."""
    trees: dict[object, set[Path]] = defaultdict(set)
    for run in runs:
        if run.by_epoch:
            trees[_identity(run), run.seed].add(_tree(run))
    repeated = {run.name for run in runs if len(trees[_identity(run), run.seed]) > 1}
    affected = [run for run in runs if run.name in repeated]
    names = dict(zip(affected, distinguishing_names(list(map(_tree, affected))), strict=True))
    return [replace(r, name=f"{r.name} ({names[r]})") if r in names else r for r in runs]


def _tree(run: Run) -> Path:
    folder = run.source.resolve().parent
    return folder.parent if folder.name.startswith("num_epochs__") else folder


def _value_order(setting: Setting) -> list[tuple[str, float, str]]:
    return [
        (name, value, "") if isinstance(value, int | float) else (name, 0.0, canonical(value))
        for name, value in sorted(setting.hyperparameters.items())
    ]


def distinct_text(value: Any, others: Sequence[Any]) -> str:
    """Three digits, or as many as it takes to tell a number from the others.

    A long list, such as a schedule's factors, is known by its ends and a number.
    """
    if isinstance(value, list) and len(str(value)) > _LONGEST_LIST:
        ends = " … ".join(distinct_text(end, ()) for end in (value[0], value[-1]))
        lists = dict.fromkeys(canonical(other) for other in others if isinstance(other, list))
        number = f"#{list(lists).index(canonical(value)) + 1}" if len(lists) > 1 else ""
        return f"[{ends}]{number}"
    if not isinstance(value, float):
        return str(value)
    rivals = {other for other in others if isinstance(other, float) and other != value}
    digits = next(
        (n for n in range(3, 17) if all(f"{r:.{n}g}" != f"{value:.{n}g}" for r in rivals)), 17
    )
    return f"{value:.{digits}g}"


def overview(settings: Sequence[Setting]) -> str:
    """How many runs and settings there are, and how many runs diverged."""
    runs, diverged = sum(len(s.runs) for s in settings), sum(s.diverged for s in settings)
    text = f"{counted(runs, 'run')} of {counted(len(settings), 'setting')}"
    return f"{text}, {diverged:,} diverged" if diverged else text


CRITERIA = {"accuracy": "valid_accuracy", "loss": "valid_loss"}


@dataclass(frozen=True)
class Selection:
    """The outcome of tuning.

    Attributes:
        key: What decided: "valid_accuracy" or "valid_loss".
        chosen: The best setting of each optimizer for which one can be named, the best first.
        caveats: What the reader should know about the choice.
    """

    key: str
    chosen: tuple[Setting, ...]
    caveats: tuple[str, ...]


def select(settings: Sequence[Setting], by: str | None = None) -> Selection:
    """Choose by the final validation "accuracy" or "loss"; by default the first, if it is there."""
    has_accuracy = any(setting.finals("valid_accuracy") for setting in settings)
    key = CRITERIA[one_of(by or ("accuracy" if has_accuracy else "loss"), "criterion", CRITERIA)]
    chosen: list[Setting] = []
    caveats: list[str] = []
    for name, candidates in by_name(settings).items():
        if len(candidates) == 1:
            chosen += candidates
        elif all(setting.diverged == len(setting.runs) for setting in candidates):
            caveats.append(f"{name}: every setting diverged, so none is chosen.")
        elif any(key not in run.final for s in candidates for run in s.runs if not run.diverged):
            caveats.append(f"{name}: some runs have no {spelled(key)}, so no setting is chosen.")
        else:
            # A setting with one lucky seed must not beat the mean of one that was run ten times.
            seeds = set.intersection(*({run.seed for run in s.runs} for s in candidates))
            chosen.append(min(candidates, key=lambda s: rank(_on_seeds(s, seeds), key)))
            caveats += _caveats(chosen[-1], candidates, len(seeds), key)
    return Selection(key, tuple(sorted(chosen, key=lambda s: rank(s, key))), tuple(caveats))


def rank(setting: Setting, key: str) -> tuple[float, float, float]:
    """Lower is better: the share of diverged seeds, then `key`, then the validation loss."""

    def badness(key: str) -> float:
        mean = setting.mean(key)
        if mean is None or math.isnan(mean):
            return math.inf
        return -mean if key == "valid_accuracy" else mean

    # Rounded, or the order of a sum would settle a tie in accuracy.
    score = round(badness(key), 9) if key == "valid_accuracy" else badness(key)
    return setting.diverged / len(setting.runs), score, badness("valid_loss")


def spelled(key: str) -> str:
    """A key such as "valid_loss" in words."""
    split, _, measure = key.rpartition("_")
    words = {"train": "training", "valid": "validation", "mini_batch": "mini-batch"}
    return f"{words.get(split, split)} {measure}"


def _on_seeds(setting: Setting, seeds: set[int | None]) -> Setting:
    return Setting(tuple(run for run in setting.runs if run.seed in seeds)) if seeds else setting


def _caveats(best: Setting, candidates: list[Setting], shared_seeds: int, key: str) -> list[str]:
    caveats = []
    if 0 < shared_seeds < max(len(setting.runs) for setting in candidates):
        caveats.append(f"chosen on the {counted(shared_seeds, 'seed')} that all settings share")
    rates = {rate for setting in candidates if (rate := setting.learning_rate)}
    if len(rates) > 2 and best.learning_rate in (min(rates), max(rates)):
        end = "smallest" if best.learning_rate == min(rates) else "largest"
        caveats.append(f"the best learning rate is the {end} that was tried")
    if key == "valid_loss" and len({str(s.hyperparameters.get("l2_reg")) for s in candidates}) > 1:
        caveats.append("the losses include the L2 penalty, which favours a small l2_reg")
    return [f"{best.name}: {caveat}." for caveat in caveats]
