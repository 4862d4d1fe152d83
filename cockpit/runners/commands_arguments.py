"""The flags of `cockpit run` and `cockpit sweep`. No torch, so that the help comes at once."""

import argparse
from typing import Any

_FURTHER_FLAGS = "Any other flag, such as --momentum 0.9 or --nesterov, goes to the optimizer."
_VALUES = (
    "A hyperparameter's values are written 0.1,0.3 or, for five on a log scale, 1e-4..1:5. "
    "Any other flag, such as --weight_decay 0 1e-4, goes to every optimizer."
)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _FURTHER_FLAGS
    parser.usage = "%(prog)s PROBLEM --optimizer NAME [KEY=VALUE ...] [options]"
    parser.add_argument("problem", metavar="PROBLEM", help="see `cockpit problems`")
    _add_shared(parser, many=False)
    _flag(parser, "random-seed", "--seed", "-r", type=int, metavar="N", help="default: 42")
    _flag(parser, "show", action="store_true", help="follow the run in a window")
    _flag(parser, "no-plot", action="store_true", help="do not save the final panel")


def add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _VALUES
    parser.usage = "%(prog)s PROBLEM... --optimizer NAME [KEY=VALUES ...]... [options]"
    parser.add_argument("problems", nargs="+", metavar="PROBLEM", help="see `cockpit problems`")
    _add_shared(parser, many=True)
    _flag(
        parser,
        *("seeds", "--seed"),
        nargs="+",
        default=["42"],
        metavar="SEED",
        help="the seeds themselves, as in 1 2 3 or 1..3 (default: 42)",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("-j", "--jobs", type=int, metavar="N", help="runs at a time (default: 1)")
    where.add_argument("--dask", metavar="ADDRESS", help="send the runs to this Dask scheduler")
    _flag(parser, "dry-run", action="store_true", help="list the runs, and start none")


def _add_shared(parser: argparse.ArgumentParser, many: bool) -> None:
    # An abbreviation would take a flag of the optimizer's for one of ours.
    parser.allow_abbrev = False
    parser.set_defaults(optimizer_flags=[])
    swept: dict[str, Any] = {"nargs": "+"} if many else {}
    parser.add_argument(
        "--optimizer",
        action="append",
        nargs="+",
        required=True,
        metavar=("NAME", "KEY=VALUE"),
        help="one of torch.optim, or module:Class; then its hyperparameters",
    )
    own = "default: the problem's"
    _flag(parser, "num-epochs", "--epochs", "-N", type=int, metavar="N", help=own, **swept)
    _flag(parser, "batch-size", "--bs", type=int, metavar="N", help=own, **swept)
    _flag(parser, "l2-reg", type=float, metavar="X", help=own, **swept)
    _flag(parser, "lr-sched-epochs", type=int, nargs="+", metavar="N", help="when the rate changes")
    _flag(parser, "lr-sched-factors", type=float, nargs="+", metavar="X", help="to what share")
    _flag(parser, "quantities", choices=("economy", "business", "full"), help="default: full")
    _flag(parser, "track-interval", type=int, metavar="N", help="steps between measurements")
    _flag(parser, "device", help="default: cuda if there is one, else cpu")
    _flag(parser, "data-dir", metavar="DIR", help="default: data_deepobs")
    _flag(parser, "output-dir", metavar="DIR", default="results", help="default: results")


def _flag(parser: argparse.ArgumentParser, name: str, *aliases: str, **options: Any) -> None:
    """Add `--name`, and out of the help's sight DeepOBS's spelling with underscores."""
    parser.add_argument(f"--{name}", *aliases, **options)
    if "-" in name:
        options.update(help=argparse.SUPPRESS, default=argparse.SUPPRESS)
        parser.add_argument(f"--{name.replace('-', '_')}", **options)
