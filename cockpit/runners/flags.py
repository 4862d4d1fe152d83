"""The flags of a run, for a script that calls the runner and for `cockpit run` and `sweep`."""

import argparse
import re
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from cockpit.errors import CockpitWarning

Declarations = Mapping[str, Mapping[str, Any]]

DEFAULTS: dict[str, Any] = {
    "random_seed": 42,
    "data_dir": "data_deepobs",
    "output_dir": "results",
    "train_log_interval": 10,
}


class Flag(NamedTuple):
    spellings: str
    help: str
    options: Mapping[str, Any]


_INT, _FLOAT = {"type": int, "metavar": "N"}, {"type": float, "metavar": "X"}
_DIR, _SWITCH = {"metavar": "DIR"}, {"action": "store_true"}
# By argument of `ScheduleCockpitRunner.run`.
FLAGS = {
    "num_epochs": Flag("--num-epochs --epochs -N", "default: the problem's", _INT),
    "batch_size": Flag("--batch-size --bs", "default: the problem's", _INT),
    "l2_reg": Flag("--l2-reg --wd --weight-decay", "default: the problem's", _FLOAT),
    "random_seed": Flag("--random-seed --seed -r", "of the weights and the batches", _INT),
    "lr_sched_epochs": Flag("--lr-sched-epochs", "when the rate changes", _INT | {"nargs": "+"}),
    "lr_sched_factors": Flag("--lr-sched-factors", "to what share", _FLOAT | {"nargs": "+"}),
    "quantities": Flag(
        "--quantities", "default: full", {"choices": ("economy", "business", "full")}
    ),
    "track_interval": Flag("--track-interval", "steps between measurements", _INT),
    "device": Flag("--device", "default: cuda if there is one, else cpu", {}),
    "data_dir": Flag("--data-dir", "where the data sets are", _DIR),
    "output_dir": Flag("--output-dir", "where the results go", _DIR),
    "no_logs": Flag("--no-logs", "write no files", _SWITCH),
    "resume": Flag("--no-resume", "start an interrupted run again", {"action": "store_false"}),
    "train_log_interval": Flag("--train-log-interval", "steps between recorded losses", _INT),
    "print_train_iter": Flag("--print-train-iter", "print each recorded batch loss", _SWITCH),
    "tb_log": Flag("--tb-log", "write losses and accuracies for TensorBoard", _SWITCH),
    "tb_log_dir": Flag("--tb-log-dir", "default: the run's folder", _DIR),
    "show_plots": Flag("--show", "follow the run in a window", _SWITCH),
    "save_final_plot": Flag("--no-plot", "do not save the final panel", {"action": "store_false"}),
}

SWEPT = ("batch_size", "num_epochs", "l2_reg")
"""Those of which a sweep takes several values."""

# sys.argv[0] of programs that run the user's code and have a command line of their own.
_HOST = re.compile(
    r"|-c|(.*[/\\])?((py\.?test|ipython3?|\w*kernel_launcher)(\.py|\.exe)?"
    r"|(pytest|ipykernel|unittest)[/\\]__main__\.py)"
)


class RaisingParser(argparse.ArgumentParser):
    """Raises, where exiting would end a notebook's kernel or a sweep."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def add_flag(
    parser: argparse.ArgumentParser,
    name: str,
    reserved: Collection[str] = (),
    short: bool = True,
    **changes: Any,
) -> None:
    """Add the flag for an argument of `run`. Where it is not given, nothing is set.

    Args:
        reserved: Names that are the optimizer's, so that its `weight_decay` never sets `l2_reg`.
        short: Whether to add spellings of one letter.
        changes: For `add_argument`, in place of the table's.
    """
    flag = FLAGS[name]
    shown = [
        spelling
        for spelling in flag.spellings.split()
        if (spelling[2:].replace("-", "_") not in reserved if spelling[1] == "-" else short)
    ]
    # DeepOBS's spellings.
    hidden = [s[:2] + s[2:].replace("-", "_") for s in shown if "-" in s[2:]]
    purpose = flag.help + (f" (default: {DEFAULTS[name]})" if name in DEFAULTS else "")
    options: dict[str, Any] = {
        "dest": name,
        "default": argparse.SUPPRESS,
        "help": purpose,
        **flag.options,
    }
    options |= changes
    if shown:
        parser.add_argument(*shown, **options)
    if hidden:
        options["help"] = argparse.SUPPRESS
        parser.add_argument(*hidden, **options)


def read_flags(
    wanted: Collection[str],
    hyperparameters: Declarations,
    reserved: Collection[str],
    argv: Sequence[str] | None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that the command line has for the `wanted` arguments and the hyperparameters.

    Args:
        reserved: As for `add_flag`.
        argv: The command line without the program's name. None stands for `sys.argv`.
    """
    hosted = argv is None and bool(_HOST.fullmatch(sys.argv[0] if sys.argv else ""))
    script = argv is None and not hosted
    parser = (argparse.ArgumentParser if script else RaisingParser)(
        prog=None if script else "runner",
        description="Train a test problem and track it with Cockpit.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=script,
        conflict_handler="resolve",
    )
    # A host's short flags and paths look like ours: pytest -rA tests/
    if "testproblem" in wanted and not hosted:
        parser.add_argument("testproblem", nargs=None if script else "?", help="a problem's name")
    for name in FLAGS:
        if name in wanted:
            add_flag(parser, name, reserved, short=not hosted)
    for name, declaration in hyperparameters.items():
        _add_hyperparameter(parser, name, declaration, script)

    found, foreign = parser.parse_known_args(sys.argv[1:] if argv is None else argv)
    if foreign and not hosted:
        warnings.warn(
            f"The runner ignores {' '.join(foreign)}: unknown, or already set in the code.",
            CockpitWarning,
            stacklevel=3,
        )
    values = vars(found)
    tuned = {name: values.pop(key) for name in hyperparameters if (key := _key(name)) in values}
    return values, tuned


def _add_hyperparameter(
    parser: argparse.ArgumentParser, name: str, declaration: Mapping[str, Any], script: bool
) -> None:
    optional = "default" in declaration
    purpose = declaration.get("help", "of the optimizer")
    options: dict[str, Any] = {"type": declaration["type"], "metavar": name.upper()}
    if declaration["type"] is bool:
        options = {"action": argparse.BooleanOptionalAction}
    elif declaration["type"] in (tuple, list):
        options |= {"type": float, "nargs": "+"}
    if optional:
        purpose += f" (default: {declaration['default']})"
    parser.add_argument(
        *dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]),
        dest=_key(name),
        required=script and not optional,
        help=purpose.replace("%", "%%"),
        **options,
    )


def _key(hyperparameter: str) -> str:
    return f"optimizer.{hyperparameter}"
