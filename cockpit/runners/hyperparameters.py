"""An optimizer's hyperparameters: DeepOBS's declarations, and a value for each."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cockpit.runners.flags import Declarations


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
