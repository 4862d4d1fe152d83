"""The settings of one run, with defaults filled in and every value checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from cockpit.arguments import whole_number
from cockpit.log.paths import expand_home
from cockpit.runners.learning_rates import epoch_factors
from cockpit.runners.problems.problem import Recipe
from cockpit.runners.results import run_folder

_DEFAULTS = {
    "random_seed": 42,
    "data_dir": "data_deepobs",
    "output_dir": "results",
    "train_log_interval": 10,
    "tb_log_dir": "none",
}


class NoDefaultError(ValueError, RuntimeError):
    """The problem has no default for a setting. DeepOBS raises a RuntimeError there."""


@dataclass(frozen=True)
class Settings:
    testproblem: str
    optimizer_name: str
    hyperparams: dict[str, Any]
    batch_size: int
    num_epochs: int
    random_seed: int
    l2_reg: float | None
    lr_factors: list[float] | None
    train_log_interval: int
    print_train_iter: bool
    data_dir: Path
    # None with `no_logs`.
    folder: Path | None
    tb_log_dir: Path | None


def resolve_settings(
    problem: Recipe, optimizer_name: str, hyperparams: dict[str, Any], given: Mapping[str, Any]
) -> Settings:
    """`given` holds those arguments of `run` that the code or the command line has set."""
    values = {
        **_DEFAULTS,
        "batch_size": problem.batch_size,
        "num_epochs": problem.num_epochs,
        **given,
    }
    if missing := [name for name in ("batch_size", "num_epochs") if values[name] is None]:
        raise NoDefaultError(f"{problem.name} has no default {' and '.join(missing)}; give a value")
    batch_size = whole_number(values["batch_size"], "batch_size", 1)
    num_epochs = whole_number(values["num_epochs"], "num_epochs", 0)
    l2_reg = _checked_l2_reg(values.get("l2_reg"))
    folder = run_folder(
        values["output_dir"],
        problem.name,
        optimizer_name,
        hyperparams,
        batch_size,
        num_epochs,
        l2_reg,
    )
    tb_log_dir = folder if values["tb_log_dir"] == "none" else expand_home(values["tb_log_dir"])
    return Settings(
        testproblem=problem.name,
        optimizer_name=optimizer_name,
        hyperparams=hyperparams,
        batch_size=batch_size,
        num_epochs=num_epochs,
        random_seed=_checked_seed(values["random_seed"]),
        l2_reg=l2_reg,
        lr_factors=epoch_factors(
            num_epochs,
            values.get("lr_schedule"),
            values.get("lr_sched_epochs"),
            values.get("lr_sched_factors"),
        ),
        train_log_interval=whole_number(values["train_log_interval"], "train_log_interval", 1),
        print_train_iter=bool(values.get("print_train_iter")),
        data_dir=expand_home(values["data_dir"]),
        folder=None if values.get("no_logs") else folder,
        tb_log_dir=tb_log_dir if values.get("tb_log") else None,
    )


def _checked_l2_reg(value: Any) -> float | None:
    if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise ValueError(f"l2_reg must be a finite number, 0 or more, got {value!r}")
    return None if value is None else float(value)


def _checked_seed(value: Any) -> int:
    if (seed := whole_number(value, "random_seed", 0)) >= 2**32:
        raise ValueError(f"random_seed must be below 2**32, which is NumPy's limit, got {seed}")
    return seed
