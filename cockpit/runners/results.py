"""Where a run's files go, in DeepOBS's layout, and how its result is written and found."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from cockpit.log.paths import expand_home

StrPath = str | os.PathLike[str]

# DeepOBS's analyzer takes every JSON file of a run's folder for a result, so the rest goes here.
COCKPIT_FOLDER = "cockpit"
_UNFIT_FOR_NAMES = str.maketrans(dict.fromkeys('/\\:*?"<>|', "-"))


def run_folder(
    output_dir: StrPath,
    problem: str,
    optimizer_name: str,
    hyperparams: Mapping[str, Any],
    batch_size: int,
    num_epochs: int,
    l2_reg: float | None = None,
) -> Path:
    """The folder that the seeds of one setting share.

    Args:
        hyperparams: Every declared hyperparameter, those at their defaults too.
        l2_reg: As passed to the runner: None stands for the problem's own.
    """
    setting: list[tuple[str, Any]] = [("num_epochs", num_epochs), ("batch_size", batch_size)]
    if l2_reg is not None:
        setting.append(("l2_reg", float(l2_reg)))
    setting += sorted(hyperparams.items())
    name = "__".join(f"{key}__{_spell(value)}" for key, value in setting)
    return expand_home(output_dir) / problem / optimizer_name / name


def find_result(
    output_dir: StrPath,
    problem: str,
    optimizer_name: str,
    hyperparams: Mapping[str, Any],
    batch_size: int,
    num_epochs: int,
    l2_reg: float | None = None,
    random_seed: int = 42,
) -> Path | None:
    """The newest result file of that run, if it has finished. A diverged run has finished."""
    folder = run_folder(
        output_dir, problem, optimizer_name, hyperparams, batch_size, num_epochs, l2_reg
    )
    return next(iter(result_files(folder, random_seed)), None)


def result_files(folder: Path, random_seed: int) -> list[Path]:
    """The newest first."""
    files = folder.glob(f"random_seed__{random_seed}__*.json")
    return sorted((file for file in files if not file.name.endswith("__log.json")), reverse=True)


def log_of(result_file: StrPath) -> Path:
    """The Cockpit log that belongs to a result file."""
    file = Path(result_file)
    return file.parent / COCKPIT_FOLDER / f"{file.stem}__log.json"


def claim_result_file(folder: Path, random_seed: int) -> Path:
    """A name that no other run has or will get. Creating its empty log is what claims it."""
    (folder / COCKPIT_FOLDER).mkdir(parents=True, exist_ok=True)
    moment = datetime.now()
    while True:
        file = folder / f"random_seed__{random_seed}__{moment:%Y-%m-%d-%H-%M-%S}.json"
        moment += timedelta(seconds=1)
        if not file.exists():
            try:
                log_of(file).touch(exist_ok=False)
            except FileExistsError:
                continue
            return file


def write_result(file: Path, result: Mapping[str, Any]) -> None:
    with replacing(file) as draft:
        draft.write_text(json.dumps(result, indent=4) + "\n", encoding="utf-8")


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A path to write to, which then becomes `file` whole or not at all."""
    draft = file.with_name(f"{file.name}.partial")
    try:
        yield draft
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _spell(value: Any) -> str:
    if isinstance(value, float):
        mantissa, e, exponent = f"{value:.10e}".partition("e")
        return f"{mantissa.rstrip('0')}{e}{exponent}"
    # The repr of a function or a class holds an address or brackets.
    return str(getattr(value, "__name__", value)).translate(_UNFIT_FOR_NAMES)
