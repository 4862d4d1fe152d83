"""What a run is, beyond its settings: its code and its data."""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from cockpit.errors import CockpitWarning
from cockpit.randomness import randomness_kept
from cockpit.runners.checkpoints import seeded
from cockpit.runners.fingerprints import fingerprint
from cockpit.runners.problems.registry import AnyProblem
from cockpit.runners.results import result_files
from cockpit.runners.settings import Settings

Identity = dict[str, str]
"""A fingerprint each for "optimizer", "problem" and "data"."""

before_running: dict[str, str] = {}
"""By the fingerprint that some code has after a run in this process, the one that it had before.

Code may count its calls or collect losses in a global, and is no other code for that.
"""


def identify(problem: AnyProblem, optimizer: Callable[..., Any], settings: Settings) -> Identity:
    return {**code_identity(problem, optimizer, settings), "data": data_identity(problem, settings)}


def code_identity(
    problem: AnyProblem, optimizer: Callable[..., Any], settings: Settings
) -> Identity:
    # The folder's name has the other values, but of a function only its name.
    functions = tuple(sorted((n, v) for n, v in settings.hyperparams.items() if callable(v)))
    package = str(getattr(optimizer, "func", optimizer).__module__).partition(".")[0]
    with _fixed_seed():  # It may import the user's modules.
        found = {
            "optimizer": fingerprint((optimizer, functions), own_packages=[package]),
            "problem": fingerprint(problem.code()),
        }
    return {part: before_running.get(value, value) for part, value in found.items()}


def data_identity(problem: AnyProblem, settings: Settings) -> str:
    """The data is loaded for this, with a fixed seed: a random split is no other data."""
    with _fixed_seed(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The run gives them.
        return fingerprint(
            tuple(map(fingerprint, problem.contents(settings.data_dir, settings.batch_size)))
        )


@contextmanager
def _fixed_seed() -> Iterator[None]:
    with randomness_kept(), seeded(0, torch.device("cpu")):  # Seeding reaches the GPU too.
        yield


@contextmanager
def running(
    identity: Identity, problem: AnyProblem, optimizer: Callable[..., Any], settings: Settings
) -> Iterator[None]:
    """What the code changes in itself inside this block is no edit."""
    try:
        yield
    finally:
        for part, value in code_identity(problem, optimizer, settings).items():
            if value != identity[part]:
                before_running[value] = identity[part]


def results_of(settings: Settings) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The whole results with this setting, seed and schedule, the newest first."""
    for file in result_files(settings.folder, settings.random_seed) if settings.folder else ():
        try:
            result = json.loads(file.read_bytes())
            schedule = (result.get("training_params") or {}).get("lr_schedule")
        except (OSError, ValueError, AttributeError):
            continue
        if "testproblem" in result and schedule == settings.lr_factors:
            yield file, result


def finished(settings: Settings, identity: Callable[[], Identity]) -> Path | None:
    """The result of this very run, or else one that does not say what code and data it had."""
    stored = {file: result.get("identity") for file, result in results_of(settings)}
    known = {file: found for file, found in stored.items() if found}
    if known:
        own = identity()
        return next((file for file, found in known.items() if found == own), None)
    if stored:
        warnings.warn(
            "Results of DeepOBS or of an earlier Cockpit count as done, though they do not say "
            "what code and data they had. If those have changed, choose another output_dir.",
            CockpitWarning,
            stacklevel=2,
        )
    return next(iter(stored), None)
