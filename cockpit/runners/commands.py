"""`cockpit problems`, `run` and `sweep`. Torch loads late, so that the help comes at once."""

import argparse
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from cockpit.extras import how_to_install
from cockpit.runners.flags import DEFAULTS, FLAGS, SWEPT, RaisingParser, add_flag
from cockpit.text import printable

_FURTHER_FLAGS = (
    "Any other flag, such as --momentum 0.9 or --nesterov, goes to the optimizer. "
    "--wd and --weight-decay stand for --l2-reg if it has no such hyperparameter. "
)
_VALUES = "A hyperparameter's values are written 0.1,0.3 or, for five on a log scale, 1e-4..1:5."
_L2_ALIASES = ("wd", "weight_decay")
_NOT_IN_A_SWEEP = ("random_seed", "no_logs", "show_plots", "save_final_plot")
_SEED_RANGE = re.compile(r"(\d{1,10})(?:\.\.(\d{1,10}))?")
_MOST_SEEDS = 10_000
_CONNECTION_SECONDS = 10


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _FURTHER_FLAGS
    parser.usage = "%(prog)s PROBLEM --optimizer NAME [KEY=VALUE ...] [options]"
    parser.add_argument("problem", metavar="PROBLEM", help="see `cockpit problems`")
    _add_optimizer(parser)
    for name in FLAGS:
        add_flag(parser, name, _L2_ALIASES)
    parser.add_argument("--wd", nargs=1, help=argparse.SUPPRESS)


def add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _FURTHER_FLAGS + _VALUES
    parser.usage = "%(prog)s PROBLEM... --optimizer NAME [KEY=VALUES ...]... [options]"
    parser.add_argument("problems", nargs="+", metavar="PROBLEM", help="see `cockpit problems`")
    _add_optimizer(parser)
    for name in FLAGS:
        if name in SWEPT:
            add_flag(parser, name, _L2_ALIASES, nargs="+")
        elif name not in _NOT_IN_A_SWEEP:
            add_flag(parser, name)
    parser.add_argument("--wd", nargs="+", help=argparse.SUPPRESS)
    seed = str(DEFAULTS["random_seed"])
    purpose = f"the seeds themselves, as in 1 2 3 or 1..3 (default: {seed})"
    parser.add_argument("--seeds", nargs="+", default=[seed], metavar="SEED", help=purpose)
    add_flag(parser, "random_seed", dest="seeds", type=str, nargs="+", help=argparse.SUPPRESS)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("-j", "--jobs", type=int, metavar="N", help="runs at a time (default: 1)")
    where.add_argument("--dask", metavar="ADDRESS", help="send the runs to this Dask scheduler")
    parser.add_argument("--dry-run", "--dry_run", action="store_true", help="only list the runs")


def _add_optimizer(parser: argparse.ArgumentParser) -> None:
    # An abbreviation would take a flag of the optimizer's for one of ours.
    parser.allow_abbrev = False
    parser.set_defaults(optimizer_flags=[])
    parser.add_argument(
        "--optimizer",
        action="append",
        nargs="+",
        required=True,
        metavar=("NAME", "KEY=VALUE"),
        help="one of torch.optim, or module:Class; then its hyperparameters",
    )


def problems_command(_: argparse.Namespace) -> None:
    from cockpit.runners.problems import describe_problems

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
    from cockpit.comparison import compare
    from cockpit.runners.sweep import plan_jobs

    if len(arguments.optimizer) > 1:
        raise ValueError("`cockpit run` takes one optimizer; `cockpit sweep` takes several")
    grids, options = _read(arguments)
    if several := [name for name, values in grids[0][1].items() if len(values) > 1]:
        raise ValueError(f"{several[0]} has several values; `cockpit sweep` tries each")
    seed = options.pop("random_seed", DEFAULTS["random_seed"])
    no_logs = options.pop("no_logs", False)
    (job,) = plan_jobs(arguments.problem, grids, [seed], options)
    if result_file := job(no_logs):
        print(*compare(result_file))


def sweep_command(arguments: argparse.Namespace) -> None:
    from cockpit.runners.sweep import finished_jobs, plan_jobs, sweep

    if arguments.jobs is not None and arguments.jobs < 1 and arguments.jobs != -1:
        raise ValueError(f"--jobs must be 1 or more, or -1 for every core, got {arguments.jobs}")
    grids, options = _read(arguments, nargs="+")
    plan = arguments.problems, grids, read_seeds(arguments.seeds)
    if arguments.dry_run:
        done = finished_jobs(jobs := plan_jobs(*plan, options))
        for job in jobs:
            print(printable(f"{'done' if job in done else 'to do':5}  {job.label}"))
        return
    with _dask_cluster(arguments.dask) if arguments.dask else nullcontext():
        report = sweep(*plan, n_jobs=arguments.jobs, **options)
    print(report)
    if report.result_files:
        folder = options.get("output_dir", DEFAULTS["output_dir"])
        print(printable(f"To see them: cockpit compare {shlex.quote(folder)}"))
    if report.failed:
        sys.stdout.flush()
        raise ValueError(f"{len(report.failed)} of the runs failed; the same command retries them")


def read_seeds(words: Sequence[str]) -> list[int]:
    seeds: list[int] = []
    for part in ",".join(words).split(","):
        match = _SEED_RANGE.fullmatch(part)
        found = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(found) <= _MOST_SEEDS:
            raise ValueError(f"a seed is a whole number or a range such as 1..5, got {part!r}")
        seeds += found
    return seeds


def _read(arguments: argparse.Namespace, **l2_options: Any) -> tuple[list[Any], dict[str, Any]]:
    """Each optimizer with its grid, and the options for the runner."""
    from cockpit.runners.grids import find_optimizer, read_optimizer, takes

    # `python -m cockpit` finds modules in the working folder, and so should `cockpit`.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    # Only now is it known whether the aliases of --l2-reg are an optimizer's.
    optimizers = [find_optimizer(words[0]) for words in arguments.optimizer]
    # `**kwargs` usually end at one of torch.optim, which has a weight_decay but no wd.
    taken = [
        name
        for name in _L2_ALIASES
        if any(takes(kind, name, by_kwargs=name != "wd") for kind in optimizers)
    ]
    further = [*arguments.optimizer_flags, *(["--wd", *arguments.wd] if arguments.wd else [])]
    parser = RaisingParser(add_help=False, allow_abbrev=False)
    add_flag(parser, "l2_reg", taken, **l2_options)
    _, flags = parser.parse_known_args(further, arguments)
    grids = [read_optimizer(words, flags) for words in arguments.optimizer]
    return grids, {name: value for name, value in vars(arguments).items() if name in FLAGS}


@contextmanager
def _dask_cluster(address: str) -> Iterator[None]:
    import joblib

    try:
        from distributed import Client
    except ImportError as error:
        raise ValueError(f"--dask needs the `dask` extra: {how_to_install('dask')}") from error
    with Client(address, timeout=_CONNECTION_SECONDS) as client:
        if not client.nthreads():
            print("Waiting for the cluster's first worker.", file=sys.stderr)
            client.wait_for_workers(1)
        with joblib.parallel_config(backend="dask"):
            yield
