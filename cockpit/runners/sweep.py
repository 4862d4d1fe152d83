"""Many runs: all planned and checked first, then spread over cores or a cluster by joblib."""

import inspect
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal, get_args

import joblib
from joblib.parallel import get_active_backend
from tqdm import tqdm

from cockpit.log.paths import expand_home
from cockpit.quantities.configurations import resolve
from cockpit.runners.flags import DEFAULTS, SWEPT
from cockpit.runners.grids import OptimizerClass, alternatives, expand, find_optimizer
from cockpit.runners.identity import (
    Identity,
    before_running,
    code_identity,
    data_identity,
    finished,
    results_of,
)
from cockpit.runners.problems import find_problem
from cockpit.runners.results import COCKPIT_FOLDER
from cockpit.runners.scheduled_runner import ScheduleCockpitRunner
from cockpit.runners.settings import Settings, resolve_settings
from cockpit.runners.sweep_process import PackedCall, pack
from cockpit.text import counted, printable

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
    before_running: Mapping[str, str] = field(default_factory=lambda: dict(before_running))

    def __call__(self, no_logs: bool = False) -> Path | None:
        before_running.update(self.before_running)  # The code arrives as earlier runs left it.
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
        seed = self.settings.random_seed
        return self.folder / COCKPIT_FOLDER / f"random_seed__{seed}__output.txt"


def finished_jobs(jobs: Iterable[Job]) -> dict[Job, Path]:
    """Those that have a result with this code and data. Only a result makes it load data."""
    data: dict[tuple[int, int], str] = {}

    def identity(job: Job) -> Identity:
        if (key := (id(job.problem), job.settings.batch_size)) not in data:
            try:
                data[key] = data_identity(job.problem, job.settings)
            except Exception:  # The run will fail in the same way, and cost no other.
                data[key] = ""
        return {**code_identity(job.problem, job.optimizer, job.settings), "data": data[key]}

    return {job: file for job in jobs if (file := finished(job.settings, partial(identity, job)))}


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
        if any(callable(v) and v != twin.settings.hyperparams[n] for n, v in hyperparams.items()):
            raise ValueError(f"two different runs would share {job.folder}; rename one's function")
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
    # A cluster's workers start in folders of their own.
    for name in ("output_dir", "data_dir"):
        checked[name] = expand_home(checked.get(name, DEFAULTS[name])).absolute()
    return checked


Status = Literal["finished", "diverged", "skipped", "failed"]


@dataclass(frozen=True)
class Outcome:
    """What became of one run.

    Attributes:
        status: "skipped" means that its result was there before the sweep.
        reason: Why it failed.
        output_file: What it printed, such as warnings or a traceback, if it printed anything.
    """

    label: str
    status: Status
    result_file: Path | None = None
    reason: str = ""
    output_file: Path | None = None

    def __str__(self) -> str:
        line = printable(f"{self.status:8}  {self.label}" + (self.reason and f": {self.reason}"))
        return line + (
            f"\n{'':10}see {printable(str(self.output_file))}" if self.output_file else ""
        )


@dataclass(frozen=True)
class SweepReport:
    """An outcome for each run, in the order of the plan. Printing it names those that failed."""

    outcomes: tuple[Outcome, ...]

    @property
    def failed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == "failed"]

    @property
    def result_files(self) -> list[Path]:
        return [outcome.result_file for outcome in self.outcomes if outcome.result_file]

    def __str__(self) -> str:
        counts = Counter(outcome.status for outcome in self.outcomes)
        parts = [f"{counts[status]:,} {status}" for status in get_args(Status) if counts[status]]
        total = counted(len(self.outcomes), "run")
        return "\n".join([f"{total}: {', '.join(parts)}", *map(str, self.failed)])


def sweep(
    problems: Any,
    optimizers: Optimizers,
    seeds: Iterable[int] = (42,),
    *,
    n_jobs: int | None = None,
    progress: bool = True,
    **options: Any,
) -> SweepReport:
    """Train every problem with every setting of every optimizer, on every seed.

    A finished run is skipped and an interrupted one resumed, unless its code or data has changed.
    Each has a process of its own, so one that fails is reported and costs no other. Inside
    `joblib.parallel_config(backend=...)` the runs go to that back end.

    Example:
        report = sweep("digits_mlp", {"SGD": {"lr": [0.1, 0.3]}, MyAdam: {}}, seeds=range(3))

    Args:
        problems: One problem as the runner takes it, or a list.
        optimizers: A grid for each name or class; or pairs of the two, to name one twice. In a
            grid, a list, a range or an array holds alternatives, and anything else is one value.
        n_jobs: How many runs at a time. By default one, or what the back end offers.
        progress: False prints nothing.
        options: For `ScheduleCockpitRunner.run`. `batch_size`, `num_epochs` and `l2_reg` may be
            lists of alternatives.
    """
    options = {"save_final_plot": False, **options, "progress": False}
    jobs = plan_jobs(problems, optimizers, seeds, options)
    outcomes = {
        job: Outcome(job.label, "skipped", file) for job, file in finished_jobs(jobs).items()
    }
    due = [job for job in jobs if job not in outcomes]
    earlier = {file for job in due for file, _ in results_of(job.settings)}
    if progress and (again := sum(any(results_of(job.settings)) for job in due)):
        print(
            f"Other code or data: {counted(again, 'run')} to do again, beside the old results.",
            file=sys.stderr,
        )
    hidden = None if progress and due else True  # None hides the bar where there is no terminal.
    with tqdm(total=len(jobs), initial=len(outcomes), unit="run", disable=hidden) as bar:
        for index, failure in _dispatch(due, n_jobs) if due else ():
            outcomes[due[index]] = outcome = _outcome(due[index], failure, earlier)
            bar.update()
            if progress:
                bar.write(f"[{len(outcomes)}/{len(jobs)}] {outcome}", file=sys.stderr)
    return SweepReport(tuple(outcomes[job] for job in jobs))


def _dispatch(jobs: Sequence[Job], n_jobs: int | None) -> Iterable[tuple[int, str | None]]:
    """The index of each job and why it failed, as the jobs end."""
    # Threads will do on this machine, since each only waits for its process.
    backend, _ = get_active_backend(prefer="threads")
    slots = joblib.effective_n_jobs(n_jobs)
    # Otherwise every run would claim all cores. A cluster sets the limit on its workers.
    is_shared = getattr(backend, "uses_threads", False) and slots > 1
    threads = max(joblib.cpu_count() // min(slots, len(jobs)), 1) if is_shared else None
    tasks = [PackedCall(i, pack(job), job.output_file, threads) for i, job in enumerate(jobs)]
    client = getattr(backend, "client", None)
    if client is not None and backend.effective_n_jobs(-1) == 1:
        # joblib takes a Dask cluster with one slot for no cluster, and would train right here.
        return (client.submit(PackedCall.run, task, pure=False).result() for task in tasks)
    parallel = joblib.Parallel(
        slots,
        prefer="threads",
        batch_size=1,
        pre_dispatch="all",
        return_as="generator_unordered" if backend.supports_return_generator else "list",
    )
    return parallel(joblib.delayed(PackedCall.run)(task) for task in tasks)


def _outcome(job: Job, failure: str | None, earlier: set[Path]) -> Outcome:
    output = job.output_file if job.output_file.exists() else None
    new = (found for found in results_of(job.settings) if found[0] not in earlier)
    if failure is None and (found := next(new, None)):
        status: Status = "diverged" if found[1].get("diverged") else "finished"
        return Outcome(job.label, status, found[0], output_file=output)
    reason = failure or f"it ended, but {job.folder} has no result; do the workers share that disk?"
    return Outcome(job.label, "failed", reason=reason, output_file=output)
