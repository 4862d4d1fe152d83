"""Logs without a result file as runs, named after their paths."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cockpit.comparison.run import ACCURACIES, LOSSES, Run
from cockpit.instruments import Readings
from cockpit.log import log_stem, read_log

_SEED = re.compile(r"[-_. ]*(?<![a-z])(?:random_)?seed[-_=]*(\d{1,18})", re.IGNORECASE)


def run_of_log(path: Path) -> Run:
    """The final values of a log. `name_by_path` gives it a name among others."""
    readings = Readings(read_log(path))
    return Run(path, log_stem(path), *outcome(readings), log_file=path, log=readings.log)


def outcome(readings: Readings) -> tuple[dict[str, float], bool]:
    """The last losses and accuracies, and whether the run has diverged."""
    found = {"mini_batch_loss": readings.vital("loss")}
    found |= {key: readings.series(key) for key in (*LOSSES, *ACCURACIES)}
    final = {
        key: float(series.values[-1])
        for key, series in found.items()
        if series and (key not in ACCURACIES or series.values.any())
    }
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


def distinguishing_names(paths: Sequence[Path]) -> list[str]:
    """The paths without the folders that all of them start with, and the parts they end in."""
    parts = [Path(os.path.normpath(path.absolute())).parts for path in paths]
    while all(len(p) > 1 for p in parts) and len({p[0] for p in parts}) == 1:
        parts = [p[1:] for p in parts]
    while all(len(p) > 1 for p in parts) and len({p[-1] for p in parts}) == 1:
        parts = [p[:-1] for p in parts]
    return ["/".join(p) for p in parts]
