"""The runs of a sweep: planned and checked before any of them starts."""

import inspect
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from cockpit.arguments import whole_number
from cockpit.log.paths import expand_home
from cockpit.quantities.configurations import resolve
from cockpit.runners.flags import DEFAULTS, SWEPT
from cockpit.runners.grids import OptimizerClass, alternatives, expand, find_optimizer
from cockpit.runners.problems import find_problem
from cockpit.runners.results import COCKPIT_FOLDER, result_files
from cockpit.runners.scheduled_runner import ScheduleCockpitRunner
from cockpit.runners.settings import Settings, resolve_settings

Grid = Mapping[str, Any]
Optimizers = Mapping[str | OptimizerClass, Grid] | Iterable[tuple[str | OptimizerClass, Grid]]

_NOT_OPTIONS = {"self", "testproblem", "hyperparams", "random_seed"}
_NOT_OPTIONS |= {"no_logs", "skip_if_exists", "argv"}


@dataclass(frozen=True, eq=False)
class Job:
    """One run. Calling it trains, and returns the path of the result file."""

    problem: Any
    optimizer: OptimizerClass
    settings: Settings
    options: Mapping[str, Any]
    label: str

    def __call__(self, no_logs: bool = False) -> Path | None:
        hyperparams = self.settings.hyperparams
        declarations = {name: {"type": type(value)} for name, value in hyperparams.items()}
        runner = ScheduleCockpitRunner(self.optimizer, declarations)
        runner.run(self.problem, hyperparams, argv=[], no_logs=no_logs, **self.options)
        return runner.result_file

    @property
    def folder(self) -> Path:
        assert self.settings.folder is not None
        return self.settings.folder

    @property
    def output_file(self) -> Path:
        """Where a sweep keeps what the run prints."""
        return (
            self.folder / COCKPIT_FOLDER / f"random_seed__{self.settings.random_seed}__output.txt"
        )

    def find_result(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest whole result of this very run. Other schedules share its folder."""
        for file in result_files(self.folder, self.settings.random_seed):
            try:
                result = json.loads(file.read_bytes())
                schedule = (result.get("training_params") or {}).get("lr_schedule")
            except (OSError, ValueError, AttributeError):
                continue
            if "testproblem" in result and schedule == self.settings.lr_factors:
                return file, result
        return None


def plan_jobs(
    problems: Any, optimizers: Optimizers, seeds: Iterable[int], options: Mapping[str, Any]
) -> list[Job]:
    """Every run once, seed by seed, so that a sweep that is cut short has covered its grid."""
    options = _checked(options)
    problems = problems if isinstance(problems, list | tuple) else [problems]
    if isinstance(optimizers, str) or not isinstance(optimizers, Iterable):
        raise TypeError(
            f'optimizers is a dict such as {{"SGD": {{"lr": 0.1}}}}, got {optimizers!r}'
        )
    if not isinstance(seeds, Iterable):
        raise TypeError(f"seeds lists the seeds, as in range(3), got {seeds!r}")
    pairs = optimizers.items() if isinstance(optimizers, Mapping) else optimizers
    grids = [(find_optimizer(given), grid) for given, grid in pairs]
    candidates = [(kind, values) for kind, grid in grids for values in expand(kind, grid)]
    swept = {name: alternatives(options[name], name) for name in SWEPT if name in options}
    variants = [dict(zip(swept, row, strict=True)) for row in product(*swept.values())]

    jobs: dict[tuple[Path, int], Job] = {}
    for seed, problem, (optimizer, hyperparams), variant in product(
        seeds, map(find_problem, problems), candidates, variants
    ):
        own = {**options, **variant, "random_seed": seed}
        own = {name: value for name, value in own.items() if value is not None}
        settings = resolve_settings(problem, optimizer.__name__, hyperparams, own)
        shown = hyperparams | {name: variant[name] for name in swept if len(swept[name]) > 1}
        values = [f"{name}={value}" for name, value in {**shown, "seed": seed}.items()]
        label = " ".join([problem.name, optimizer.__name__, *values])
        job = Job(problem, optimizer, settings, own, label)
        twin = jobs.setdefault((job.folder, settings.random_seed), job)
        if twin.optimizer is not optimizer or twin.problem != problem:
            raise ValueError(f"two different runs would share {job.folder}; rename one's class")
    if not jobs:
        raise ValueError("a sweep needs at least one problem, one optimizer and one seed")
    return list(jobs.values())


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    known = inspect.signature(ScheduleCockpitRunner.run).parameters.keys() - _NOT_OPTIONS
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"a sweep has no option {unknown[0]!r}; it has {', '.join(sorted(known))}")
    checked = {name: value for name, value in options.items() if value is not None}
    if "quantities" in checked:
        checked["quantities"] = resolve(checked["quantities"])
    if "track_interval" in checked:
        whole_number(checked["track_interval"], "track_interval", 1)
    # A cluster's workers start in folders of their own.
    for name in ("output_dir", "data_dir"):
        checked[name] = expand_home(checked.get(name, DEFAULTS[name])).absolute()
    return checked
