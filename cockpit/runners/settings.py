"""The settings of one run, with defaults filled in and every value checked."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from cockpit.arguments import whole_number
from cockpit.log.paths import expand_home
from cockpit.runners.flags import DEFAULTS, Declarations
from cockpit.runners.problems.registry import AnyProblem
from cockpit.runners.results import run_folder

LrSchedule = Callable[[int], Callable[[int], float]]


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
    track_interval: int | None
    print_train_iter: bool
    data_dir: Path
    # None with `no_logs`.
    folder: Path | None
    tb_log_dir: Path | None


def resolve_settings(
    problem: AnyProblem, optimizer_name: str, hyperparams: dict[str, Any], given: Mapping[str, Any]
) -> Settings:
    """`given` holds those arguments of `run` that the code or the command line has set."""
    values = {
        **DEFAULTS,
        "batch_size": problem.batch_size,
        "num_epochs": problem.num_epochs,
        **given,
    }
    if missing := [name for name in ("batch_size", "num_epochs") if values[name] is None]:
        raise NoDefaultError(f"{problem.name} has no default {' and '.join(missing)}; give a value")
    batch_size = whole_number(values["batch_size"], "batch_size", 1)
    num_epochs = whole_number(values["num_epochs"], "num_epochs", 0)
    l2_reg = _checked_l2_reg(values.get("l2_reg"))
    setting = problem.name, optimizer_name, hyperparams, batch_size, num_epochs, l2_reg
    folder = run_folder(values["output_dir"], *setting)
    if (track_interval := values.get("track_interval")) is not None:
        track_interval = whole_number(track_interval, "track_interval", 1)
    # "none" is DeepOBS's default.
    tb_log_dir = values.get("tb_log_dir", "none")
    tb_log_dir = folder if tb_log_dir == "none" else expand_home(tb_log_dir)
    return Settings(
        testproblem=problem.name,
        optimizer_name=optimizer_name,
        hyperparams=hyperparams,
        batch_size=batch_size,
        num_epochs=num_epochs,
        random_seed=_checked_seed(values["random_seed"]),
        l2_reg=l2_reg,
        lr_factors=_epoch_factors(num_epochs, values),
        train_log_interval=whole_number(values["train_log_interval"], "train_log_interval", 1),
        track_interval=track_interval,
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


def _epoch_factors(num_epochs: int, given: Mapping[str, Any]) -> list[float] | None:
    """From either of DeepOBS's two ways to state a schedule. None if there is no schedule."""
    lr_schedule = given.get("lr_schedule")
    epochs, factors = given.get("lr_sched_epochs"), given.get("lr_sched_factors")
    if epochs is not None or factors is not None:
        if lr_schedule is not None:
            raise ValueError("give lr_schedule or lr_sched_epochs and lr_sched_factors, not both")
        factor_at = _staircase(list(epochs or ()), list(factors or ()))
    elif lr_schedule is None:
        return None
    elif not callable(lr_schedule) or not callable(factor_at := lr_schedule(num_epochs)):
        raise TypeError(
            "lr_schedule takes the number of epochs and returns a function from the epoch to a "
            "factor, like `lambda num_epochs: lambda epoch: 0.95**epoch`"
        )
    return [_checked_factor(factor_at(epoch), epoch) for epoch in range(num_epochs)]


def _staircase(epochs: list[int], factors: list[float]) -> Callable[[int], float]:
    if len(epochs) != len(factors) or epochs != sorted(set(epochs)):
        raise ValueError(
            "lr_sched_epochs must rise and lr_sched_factors must have a factor for each, "
            f"got {epochs} and {factors}"
        )
    return lambda epoch: [1.0, *factors][bisect_right(epochs, epoch)]


def _checked_factor(factor: Any, epoch: int) -> float:
    if not (hasattr(factor, "__float__") and 0 <= float(factor) < math.inf):
        raise ValueError(
            f"the learning-rate schedule gives {factor!r} for epoch {epoch}; "
            "a factor is a finite number, 0 or more"
        )
    return float(factor)


def check_declarations(declarations: Declarations) -> Declarations:
    example = '{"lr": {"type": float}, "momentum": {"type": float, "default": 0.9}}'
    if not isinstance(declarations, Mapping):
        raise TypeError(f"hyperparameter_names is a dict like {example}, got {declarations!r}")
    for name, declaration in declarations.items():
        if not (isinstance(declaration, Mapping) and callable(declaration.get("type"))):
            raise TypeError(f"the hyperparameter {name!r} needs a type, as in {example}")
    return declarations


def check_declared(given: Mapping[str, Any], declarations: Declarations) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"hyperparams is a dict of values, got {given!r}")
    if undeclared := [name for name in given if name not in declarations]:
        raise ValueError(
            f"hyperparams has {undeclared[0]!r}, which the runner's hyperparameter_names does not "
            f"declare; it declares {', '.join(declarations) or 'nothing'}"
        )


def complete(given: Mapping[str, Any], declarations: Declarations) -> dict[str, Any]:
    """A value for every declared hyperparameter, with defaults for those not given."""
    values = {}
    for name, declaration in declarations.items():
        if name not in given and "default" not in declaration:
            raise ValueError(
                f"the hyperparameter {name!r} has no value: pass hyperparams={{{name!r}: ...}} "
                f"or --{name}, or declare a default"
            )
        value = _without_numpy(given.get(name, declaration.get("default")))
        if declaration["type"] is tuple and isinstance(value, list):
            value = tuple(value)
        values[name] = value
    return values


def _without_numpy(value: Any) -> Any:
    """A rate from np.logspace would end up in the checkpoint, which holds plain data only."""
    if type(value) in (tuple, list):
        return type(value)(map(_without_numpy, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value
