"""Hyperparameters and seeds, from the words of a command line."""

import ast
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from cockpit.runners.sweep_grids import OptimizerClass, find_optimizer, tuple_length

_WORDS = {"true": True, "false": False, "none": None, "inf": math.inf}
_NUMBER = r"\d*\.?\d+(?:[eE][-+]?\d+)?"
_LOG_RANGE = re.compile(rf"({_NUMBER})\.\.({_NUMBER}):(\d{{1,3}})")
_SEED_RANGE = re.compile(r"(\d{1,10})(?:\.\.(\d{1,10}))?")
_MOST_SEEDS = 10_000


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
    texts = _flag_texts(flags) | own
    return optimizer, {n: _values(n, t, tuple_length(optimizer, n)) for n, t in texts.items()}


def read_seeds(words: Sequence[str]) -> list[int]:
    seeds: list[int] = []
    for part in ",".join(words).split(","):
        match = _SEED_RANGE.fullmatch(part)
        found = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(found) <= _MOST_SEEDS:
            raise ValueError(f"a seed is a whole number or a range such as 1..5, got {part!r}")
        seeds += found
    return seeds


def _flag_texts(flags: Sequence[str]) -> dict[str, str]:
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
