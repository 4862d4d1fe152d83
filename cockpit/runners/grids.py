"""Optimizers by name, and grids of their hyperparameters, from code or from a command line."""

import ast
import difflib
import inspect
import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch

from cockpit.runners.problems.registry import imported
from cockpit.runners.run import OptimizerClass

_WORDS = {"true": True, "false": False, "none": None, "inf": math.inf}
_NUMBER = r"\d*\.?\d+(?:[eE][-+]?\d+)?"
_LOG_RANGE = re.compile(rf"({_NUMBER})\.\.({_NUMBER}):(\d{{1,3}})")


def find_optimizer(given: str | OptimizerClass) -> OptimizerClass:
    """The class for a name in torch.optim, in any case, or for `module:Class`."""
    if not isinstance(given, str):
        if not callable(given) or not hasattr(given, "__name__"):
            raise TypeError(f"an optimizer is given by its name or its class, got {given!r}")
        return given
    module, colon, attribute = given.rpartition(":")
    if colon:
        found = imported(module, attribute, "optimizer")
        if not callable(found) or not hasattr(found, "__name__"):
            raise ValueError(f"{given} is not an optimizer's class")
        return found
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
    if unknown := [name for name in grid if not takes(optimizer, name)]:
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


def takes(optimizer: OptimizerClass, name: str, by_kwargs: bool = True) -> bool:
    _, *parameters = inspect.signature(optimizer).parameters.values()
    return any(p.name == name or (by_kwargs and p.kind is p.VAR_KEYWORD) for p in parameters)


def _tuple_length(optimizer: OptimizerClass, name: str) -> int:
    """How many items the default of a hyperparameter has, as Adam's betas have 2. Else 0."""
    parameter = inspect.signature(optimizer).parameters.get(name)
    return len(parameter.default) if parameter and isinstance(parameter.default, tuple) else 0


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


def read_optimizer(
    words: Sequence[str], flags: Sequence[str]
) -> tuple[OptimizerClass, dict[str, list[Any]]]:
    """From `NAME KEY=VALUES ...` and the flags for all optimizers, which those override."""
    optimizer = find_optimizer(words[0])
    own: dict[str, str] = {}
    for word in words[1:]:
        name, equals, text = word.partition("=")
        if not equals or not name:
            raise ValueError(f"after --optimizer {words[0]}, expected KEY=VALUE, got {word!r}")
        _set_once(own, name, text)
    texts = _flag_texts(flags, optimizer) | own
    return optimizer, {n: _values(n, t, _tuple_length(optimizer, n)) for n, t in texts.items()}


def _flag_texts(flags: Sequence[str], optimizer: OptimizerClass) -> dict[str, str]:
    groups: list[list[str]] = []
    for word in flags:
        if word.startswith("--"):
            groups.append(word[2:].split("=", 1))
        elif groups and not re.match("-[a-zA-Z]", word):
            groups[-1].append(word)
        else:
            raise ValueError(f"unexpected argument {word!r}")
    texts: dict[str, str] = {}
    for name, *values in groups:
        if not values and name.startswith("no-") and not takes(optimizer, name.replace("-", "_")):
            name, values = name.removeprefix("no-"), ["False"]
        _set_once(texts, name, ",".join(values) if values else "True")
    return texts


def _set_once(texts: dict[str, str], name: str, text: str) -> None:
    if (name := name.replace("-", "_")) in texts:
        raise ValueError(f"{name} is given twice; write its values as {name}=A,B")
    texts[name] = text


def _values(name: str, text: str, tuple_items: int) -> list[Any]:
    # Commas inside brackets belong to one value.
    parts = [part.strip() for part in re.split(r",(?![^(\[]*[)\]])", text)]
    if not all(parts):
        raise ValueError(f"{name}={text} lacks a value")
    values = [value for part in parts for value in _part(name, part)]
    values = [tuple(value) if isinstance(value, list) else value for value in values]
    if tuple_items and not all(isinstance(value, tuple) for value in values):
        if len(values) != tuple_items:
            raise ValueError(f"{name} takes {tuple_items} numbers; write several as (A,B),(C,D)")
        return [tuple(values)]
    return values


def _part(name: str, text: str) -> list[Any]:
    if ".." in text:
        match = _LOG_RANGE.fullmatch(text)
        if (
            not match
            or int(match[3]) < 2
            or not all(0 < float(match[i]) < math.inf for i in (1, 2))
        ):
            raise ValueError(
                f"{name}={text}: a range is FIRST..LAST:COUNT, above 0, as in 1e-4..1:5"
            )
        # Rounded, so that a longer grid finds the finished runs of a shorter one.
        points = np.geomspace(float(match[1]), float(match[2]), int(match[3]))
        return [float(f"{point:.4g}") for point in points]
    try:
        return [ast.literal_eval(text)]
    except (ValueError, SyntaxError):
        return [_WORDS.get(text.lower(), text)]
