"""DeepOBS's command line: what is not given in code becomes a flag."""

import argparse
import re
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from cockpit.errors import CockpitWarning

Declarations = Mapping[str, Mapping[str, Any]]

_SWITCH = {"action": "store_true"}
# By argument of `run`: further spellings, the help, and what argparse needs.
_FLAGS: dict[str, tuple[tuple[str, ...], str, Mapping[str, Any]]] = {
    "batch_size": (("--bs",), "default: the problem's", {"type": int}),
    "num_epochs": (("-N",), "default: the problem's", {"type": int}),
    "random_seed": (("-r",), "default: 42", {"type": int}),
    "data_dir": ((), "where the data sets are (default: data_deepobs)", {}),
    "output_dir": ((), "where the results go (default: results)", {}),
    "l2_reg": (("--wd", "--weight_decay"), "default: the problem's", {"type": float}),
    "no_logs": ((), "write no files", _SWITCH),
    "train_log_interval": ((), "steps between recorded batch losses (default: 10)", {"type": int}),
    "print_train_iter": ((), "print each recorded batch loss", _SWITCH),
    "tb_log": ((), "write losses and accuracies for TensorBoard", _SWITCH),
    "tb_log_dir": ((), "default: the run's folder", {}),
    "lr_sched_epochs": ((), "epochs at which the rate changes", {"type": int, "nargs": "+"}),
    "lr_sched_factors": ((), "factors on the base rate from then", {"type": float, "nargs": "+"}),
}
ARGUMENTS_WITH_FLAGS = ("testproblem", *_FLAGS)

# sys.argv[0] of programs that run the user's code and have a command line of their own.
_HOST = re.compile(
    r"|-c|(.*[/\\])?((py\.?test|ipython3?|\w*kernel_launcher)(\.py|\.exe)?"
    r"|(pytest|ipykernel|unittest)[/\\]__main__\.py)"
)


class _QuietParser(argparse.ArgumentParser):
    """Raises, where exiting would end a notebook's kernel or a sweep."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def read_flags(
    wanted: Collection[str],
    hyperparameters: Declarations,
    reserved: Collection[str],
    argv: Sequence[str] | None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that the command line has for the `wanted` arguments and the hyperparameters.

    Args:
        reserved: Names that are the optimizer's, so that its `weight_decay` never sets `l2_reg`.
        argv: The command line without the program's name. None stands for `sys.argv`.
    """
    hosted = argv is None and bool(_HOST.fullmatch(sys.argv[0] if sys.argv else ""))
    script = argv is None and not hosted
    parser = (argparse.ArgumentParser if script else _QuietParser)(
        prog=None if script else "runner",
        description="Train a test problem and track it with Cockpit.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=script,
    )
    # A host's short flags and paths look like ours: pytest -rA tests/
    if "testproblem" in wanted and not hosted:
        parser.add_argument("testproblem", nargs=None if script else "?", help="a problem's name")
    for name, declaration in hyperparameters.items():
        _add_hyperparameter(parser, name, declaration, script)
    for name, (aliases, purpose, options) in _FLAGS.items():
        spellings = [
            flag
            for flag in (f"--{name}", *aliases)
            if flag[2:] not in reserved and (flag.startswith("--") or not hosted)
        ]
        if name in wanted and spellings:
            parser.add_argument(*spellings, dest=name, help=purpose, **options)

    found, foreign = parser.parse_known_args(sys.argv[1:] if argv is None else argv)
    if foreign and not hosted:
        warnings.warn(
            f"The runner ignores {' '.join(foreign)}: unknown, or already set in the code.",
            CockpitWarning,
            stacklevel=4,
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
        f"--{name}",
        dest=_key(name),
        required=script and not optional,
        help=purpose.replace("%", "%%"),
        **options,
    )


def _key(hyperparameter: str) -> str:
    return f"optimizer.{hyperparameter}"
