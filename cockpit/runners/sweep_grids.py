"""Optimizers by name, and every combination of their hyperparameters."""

import difflib
import importlib
import inspect
from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

import numpy as np
import torch

from cockpit.errors import reason_of

OptimizerClass = Callable[..., torch.optim.Optimizer]


def find_optimizer(given: str | OptimizerClass) -> OptimizerClass:
    """The class for a name in torch.optim, in any case, or for `module:Class`."""
    if not isinstance(given, str):
        if not callable(given) or not hasattr(given, "__name__"):
            raise TypeError(f"an optimizer is given by its name or its class, got {given!r}")
        return given
    module, colon, attribute = given.rpartition(":")
    if colon:
        return _imported(module, attribute)
    known = {
        name.lower(): kind
        for name, kind in vars(torch.optim).items()
        if isinstance(kind, type) and torch.optim.Optimizer in kind.__mro__[1:]
    }
    if given.lower() in known:
        return known[given.lower()]
    close = difflib.get_close_matches(given.lower(), known)
    names = ", ".join(known[name].__name__ for name in close or sorted(known))
    raise ValueError(f"unknown optimizer {given!r}; try {names}, or module:Class for your own")


def alternatives(values: Any, name: str) -> list[Any]:
    """The items of a list, a range or an array. Anything else, a tuple too, is one value."""
    if isinstance(values, np.ndarray | np.generic):
        values = values.tolist()
    found = list(values) if isinstance(values, list | range) else [values]
    if not found:
        raise ValueError(f"{name} has no value to try")
    return [value.item() if isinstance(value, np.generic) else value for value in found]


def expand(optimizer: OptimizerClass, grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each combination of the values in `grid`, checked against the optimizer's signature."""
    if not isinstance(grid, Mapping):
        raise TypeError(f'a grid is a dict such as {{"lr": [0.1, 0.01]}}, got {grid!r}')
    _, *parameters = inspect.signature(optimizer).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if not takes_any and (unknown := [name for name in grid if name not in named]):
        raise ValueError(
            f"{optimizer.__name__} has no hyperparameter {unknown[0]!r}; it has {', '.join(named)}"
        )
    if missing := [name for name, p in named.items() if p.default is p.empty and name not in grid]:
        raise ValueError(f"{optimizer.__name__} needs a value for {', '.join(missing)}")
    columns = [
        [_typed(name, value, named.get(name)) for value in alternatives(values, name)]
        for name, values in grid.items()
    ]
    return [dict(zip(grid, row, strict=True)) for row in product(*columns)]


def tuple_length(optimizer: OptimizerClass, name: str) -> int:
    """How many items the default of a hyperparameter has, as Adam's betas have 2. Else 0."""
    parameter = inspect.signature(optimizer).parameters.get(name)
    return len(parameter.default) if parameter and isinstance(parameter.default, tuple) else 0


def _imported(module: str, attribute: str) -> OptimizerClass:
    try:
        found = getattr(importlib.import_module(module), attribute, None)
    except Exception as error:  # Importing runs the user's code.
        hint = "; write the module's name, without .py" if module.endswith(".py") else ""
        raise ValueError(f"cannot import {module!r}: {reason_of(error)}{hint}") from error
    if not callable(found) or not hasattr(found, "__name__"):
        raise ValueError(f"the module {module!r} has no optimizer named {attribute!r}")
    return found


def _typed(name: str, value: Any, parameter: inspect.Parameter | None) -> Any:
    default = None if parameter is None else parameter.default
    if isinstance(default, bool) and not isinstance(value, int):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    is_real = name == "lr" or isinstance(default, float)
    is_real = is_real or (parameter is not None and "float" in str(parameter.annotation))
    if is_real and isinstance(value, str | bool) and not isinstance(default, str | bool):
        raise ValueError(f"{name} must be a number, got {value!r}")
    # lr=1 and lr=1.0 are one setting, and must share a folder.
    return float(value) if is_real and type(value) is int else value
