"""What `cockpit problems`, `cockpit run` and `cockpit sweep` do."""

import argparse
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import joblib

from cockpit.comparison import compare
from cockpit.log.printable import printable
from cockpit.runners.commands_values import read_optimizer, read_seeds
from cockpit.runners.problems import describe_problems
from cockpit.runners.sweep import sweep
from cockpit.runners.sweep_jobs import plan_jobs

_OPTIONS = (
    *("num_epochs", "batch_size", "l2_reg", "lr_sched_epochs", "lr_sched_factors"),
    *("quantities", "track_interval", "device", "data_dir", "output_dir"),
)
_CONNECTION_SECONDS = 10


def problems_command() -> None:
    rows = [("Problem", "Data", "Parameters", "Batch", "Epochs", "Network")]
    for name, dataset, *counts, description in describe_problems():
        size, batch, epochs = ("-" if count is None else f"{count:,}" for count in counts)
        rows.append((name, dataset, size, batch, epochs, description))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{a}{width}}" for cell, a, width in zip(row, "<<>>><", widths, strict=True))
        print(printable("  ".join(cells).rstrip()))
    print("\n-: no default, so give --batch-size and --num-epochs; or a size that the data decides")


def run_command(arguments: argparse.Namespace) -> None:
    _import_from_here()
    if len(arguments.optimizer) > 1:
        raise ValueError("`cockpit run` takes one optimizer; `cockpit sweep` takes several")
    optimizer, grid = read_optimizer(arguments.optimizer[0], arguments.optimizer_flags)
    if several := [name for name, values in grid.items() if len(values) > 1]:
        raise ValueError(f"{several[0]} has several values; `cockpit sweep` tries each")
    seed = 42 if arguments.random_seed is None else arguments.random_seed
    plots = {"show_plots": arguments.show, "save_final_plot": not arguments.no_plot}
    (job,) = plan_jobs(arguments.problem, [(optimizer, grid)], [seed], _options(arguments) | plots)
    print(*compare(job()))


def sweep_command(arguments: argparse.Namespace) -> None:
    _import_from_here()
    if arguments.jobs is not None and arguments.jobs < 1 and arguments.jobs != -1:
        raise ValueError(f"--jobs must be 1 or more, or -1 for every core, got {arguments.jobs}")
    grids = [read_optimizer(words, arguments.optimizer_flags) for words in arguments.optimizer]
    plan, options = (arguments.problems, grids, read_seeds(arguments.seeds)), _options(arguments)
    if arguments.dry_run:
        for job in plan_jobs(*plan, options):
            print(printable(f"{'done' if job.find_result() else 'to do':5}  {job.label}"))
        return
    with _dask_cluster(arguments.dask) if arguments.dask else nullcontext():
        report = sweep(*plan, n_jobs=arguments.jobs, **options)
    print(report)
    if report.result_files:
        print(printable(f"To see them: cockpit compare {shlex.quote(arguments.output_dir)}"))
    if report.failed:
        sys.stdout.flush()
        raise ValueError(f"{len(report.failed)} of the runs failed; the same command retries them")


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in _OPTIONS}


def _import_from_here() -> None:
    """`python -m cockpit` finds modules in the working folder, and so should `cockpit`."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)


@contextmanager
def _dask_cluster(address: str) -> Iterator[None]:
    try:
        from distributed import Client
    except ImportError as error:
        raise ValueError(
            "--dask needs the `dask` extra: pip install 'cockpit-debugger[dask]'"
        ) from error
    with Client(address, timeout=_CONNECTION_SECONDS) as client:
        if not client.nthreads():
            print("Waiting for the cluster's first worker.", file=sys.stderr)
            client.wait_for_workers(1)
        with joblib.parallel_config(backend="dask"):
            yield
