"""From the paths that a user names to runs: logs, result files, run folders and whole trees."""

import json
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from cockpit.comparison.run import ACCURACIES, LOSSES, ResultError, Run, read_result
from cockpit.errors import CockpitWarning
from cockpit.instruments import Readings, Series
from cockpit.log import LogError, log_stem, read_log
from cockpit.log.paths import expand_home, find_log, json_files, packed_path, stamp
from cockpit.log.unpacking import read_text
from cockpit.text import counted, printable

_RESULT_START, _LOG_END, _LOG_FOLDER = "random_seed__", "__log", "cockpit"
_IDENTITY_PARTS = {"optimizer": "code", "problem": "problem", "data": "data"}
SUPERSEDED = re.compile(r".*\.old\d+")
_RESULT_MARK = re.compile(r'\s*\{.*"(testproblem|train_losses)"\s*:', re.DOTALL)
_SEED = re.compile(r"[-_. ]*(?<![a-z])(?:random_)?seed[-_=]*(\d{1,18})", re.IGNORECASE)


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Run]:
    """The runs at or under `paths`, each once.

    A file that is named must be readable. A damaged one in a folder is left out with a warning.
    """
    runs: dict[Path, Run] = {}
    for path in map(expand_home, paths):
        found = _in_folder(path) if path.is_dir() else [_named(path)]
        for run in found:
            if run.is_named or run.source.resolve() not in runs:
                runs[run.source.resolve()] = run
    if not runs:
        raise ValueError("name at least one log or folder to compare")
    logs = [run for run in runs.values() if not run.by_epoch]
    return [*name_by_version([run for run in runs.values() if run.by_epoch]), *name_by_path(logs)]


def warn(message: str) -> None:
    warnings.warn(printable(message), CockpitWarning, stacklevel=3)


def _named(path: Path) -> Run:
    file = find_log(path)
    run = _read(result_beside(file) or file)
    return replace(run, is_named=True)


def _in_folder(folder: Path) -> list[Run]:
    runs, troubles, unfinished = [], [], []
    for file in _json_files(folder):
        stem = log_stem(file)
        if stem.startswith(_RESULT_START) and stem.endswith(_LOG_END):
            if (result := result_beside(file)) is None:
                unfinished.append(file)
            if result is None or result.resolve().is_relative_to(folder.resolve()):
                continue
            file = result
        try:
            runs.append(replace(_read(file), is_named=file.parent == folder))
        except (ResultError, LogError) as error:
            # Other JSON, such as a configuration, has every right to lie beside the logs.
            if isinstance(error, ResultError) or "not a Cockpit log" not in str(error):
                troubles.append(str(error))
    if unfinished:
        count = counted(len(unfinished), "unfinished run")
        troubles.append(f"{folder}: holds {count}; name a log to see it, such as {unfinished[0]}")
    if not runs:
        raise ValueError(troubles[0] if troubles else f"{folder}: holds no log and no result file")
    for trouble in troubles:
        warn(f"left out: {trouble}")
    return runs


def _json_files(folder: Path) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        warn(f"left out: {error.filename}: {error.strerror}")

    for file in json_files(folder, unreadable, followlinks=True):
        is_twin = file.suffix == ".gz" and os.path.lexists(file.with_suffix(""))
        if not is_twin and not SUPERSEDED.fullmatch(log_stem(file)):
            yield file


def _read(file: Path) -> Run:
    stem = log_stem(file)
    if stem.endswith(_LOG_END):
        return run_of_log(file)
    if not stem.startswith(_RESULT_START):
        try:
            return run_of_log(file)
        except LogError:
            if not _looks_like_a_result(file):
                raise
    name = f"{stem}{_LOG_END}.json"
    log = _existing(file.parent / _LOG_FOLDER / name, file.with_name(name))
    return replace(read_result(file), log_file=log)


def _looks_like_a_result(file: Path) -> bool:
    try:
        return bool(_RESULT_MARK.match(read_text(file).content))
    except (OSError, ValueError):
        return False


def result_beside(log: Path) -> Path | None:
    """The result file of a runner's log: in the folder above, or where the 2020 Cockpit put it."""
    if not (stem := log_stem(log)).endswith(_LOG_END):
        return None
    name = f"{stem.removesuffix(_LOG_END)}.json"
    above = log.parent.parent if log.parent.name else log.parent / ".."
    return _existing(above / name, log.with_name(name))


def _existing(*files: Path) -> Path | None:
    return next((f for file in files for f in (file, packed_path(file)) if f.is_file()), None)


def run_of_log(path: Path) -> Run:
    """The final values of a log. `name_by_path` gives it a name among others."""
    readings = Readings(read_log(path))
    return Run(path, log_stem(path), *outcome(readings), log_file=path, log=readings.log)


def results_of(readings: Readings) -> dict[str, Series]:
    """The losses and accuracies that a log has."""
    found = {"mini_batch_loss": readings.vital("loss")}
    found |= {key: readings.series(key) for key in (*LOSSES, *ACCURACIES)}
    return {key: s for key, s in found.items() if s and (key not in ACCURACIES or s.values.any())}


def outcome(readings: Readings) -> tuple[dict[str, float], bool]:
    """The last losses and accuracies, and whether the run has diverged."""
    final = {key: float(series.values[-1]) for key, series in results_of(readings).items()}
    diverged = not np.isfinite([v for key, v in final.items() if key not in ACCURACIES]).all()
    return final, diverged


def name_by_path(runs: Sequence[Run]) -> list[Run]:
    """Name each run by what tells its path from the others. A part like `seed3` is its seed."""
    paths, seeds = [], []
    for run in runs:
        path = str(run.source.absolute().with_name(log_stem(run.source)))
        *_, last = None, *_SEED.finditer(path)
        paths.append(Path(path[: last.start()] + path[last.end() :] if last else path))
        seeds.append(int(last[1]) if last else None)
    named = zip(runs, distinguishing_names(paths), seeds, strict=True)
    return [replace(run, name=name, seed=seed) for run, name, seed in named]


def name_by_version(results: Sequence[Run]) -> list[Run]:
    """Results of other code or data get other names, so that they are not pooled as seeds."""
    identities = {run: _identity_of(run.source) for run in results}
    labels: dict[Run, dict[str, None]] = defaultdict(dict)
    for part, word in _IDENTITY_PARTS.items():
        groups: dict[tuple[str, str], dict[Run, str]] = defaultdict(dict)
        for run, identity in identities.items():
            groups[run.problem, run.name if part == "optimizer" else ""][run] = identity.get(
                part, ""
            )
        for versions in groups.values():
            for run, label in _version_labels(versions, word).items():
                labels[run][label] = None
    named = [
        replace(r, name=f"{r.name} ({', '.join(labels[r])})") if r in labels else r for r in results
    ]
    pairs = list(zip(named, identities.values(), strict=True))
    known = {(run.problem, run.name) for run, identity in pairs if identity}
    if unknown := [r for r, identity in pairs if not identity and (r.problem, r.name) in known]:
        count = counted(len(unknown), "result")
        warn(f"unknown code and data: {count} such as {unknown[0].source}, taken to be the others'")
    return named


def _identity_of(result: Path) -> dict[str, str]:
    """Empty for a result of DeepOBS, or of Cockpit 0.1.0."""
    try:
        return _stored_identity(result, stamp(result.stat()))
    except (OSError, ValueError, AttributeError):  # It has changed since it was read.
        return {}


@lru_cache(maxsize=2**12)
def _stored_identity(result: Path, _stamp: object) -> dict[str, str]:
    found = json.loads(read_text(result).content).get("identity")
    return {part: str(value) for part, value in found.items()} if isinstance(found, dict) else {}


def _version_labels(versions: dict[Run, str], word: str) -> dict[Run, str]:
    """None if there is one version. Else its tree if it has one to itself, or its number by age."""
    # The names of result files end in their time.
    oldest_first = sorted(versions, key=lambda run: run.source.name.rpartition("__")[2])
    known = list(dict.fromkeys(filter(None, map(versions.get, oldest_first))))
    if len(known) < 2:
        return {}
    trees = {run: run.source.resolve().parent.parent.parent for run in versions}
    if len({(versions[r], trees[r]) for r in versions}) == len(set(trees.values())) == len(known):
        return dict(zip(trees, distinguishing_names(list(trees.values())), strict=True))
    return {r: f"{word} {known.index(v) + 1 if v else 'unknown'}" for r, v in versions.items()}


def distinguishing_names(paths: Sequence[Path]) -> list[str]:
    """The paths without the folders that all of them start with, and the parts they end in."""
    parts = [Path(os.path.normpath(path.absolute())).parts for path in paths]
    while all(len(p) > 1 for p in parts) and len({p[0] for p in parts}) == 1:
        parts = [p[1:] for p in parts]
    while all(len(p) > 1 for p in parts) and len({p[-1] for p in parts}) == 1:
        parts = [p[:-1] for p in parts]
    return ["/".join(p) for p in parts]
