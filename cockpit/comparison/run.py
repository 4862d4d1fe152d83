"""One run, as a comparison sees it, whether it comes from a result file or from a log."""

import json
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cockpit.instruments.marks import Array
from cockpit.log import Log
from cockpit.log.unpacking import read_text
from cockpit.log.values import restore_non_finite

SPLITS = ("train", "valid", "test")
LOSSES = tuple(f"{split}_loss" for split in SPLITS)
ACCURACIES = tuple(f"{split}_accuracy" for split in SPLITS)


@dataclass(frozen=True, eq=False)
class Run:
    """One seed of one setting.

    Attributes:
        source: The result file, or the log of a run that has none.
        name: The optimizer's, or for a mere log one made from its path.
        final: The last value of each loss and accuracy, under the log's keys: "valid_loss", ...
        by_epoch: The same keys, with a value before each epoch and after the last.
        hyperparameters: All that a result file says on the setting, with batch size and epochs.
        log: The contents of `log_file`, where they had to be read to know `final`.
        is_named: Whether the user named this very run, and not a tree that holds it.
    """

    source: Path
    name: str
    final: Mapping[str, float]
    diverged: bool = False
    problem: str = ""
    seed: int | None = None
    by_epoch: Mapping[str, Array] = field(default_factory=dict)
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    log_file: Path | None = None
    log: Log | None = None
    is_named: bool = False


_LISTS = {f"{split}_loss": f"{split}_losses" for split in SPLITS}
_LISTS |= {f"{split}_accuracy": f"{split}_accuracies" for split in SPLITS}
# These change what is seen of a run, and not the run.
_OBSERVATION = {"track_interval", "plot_interval", "quantities"}
_OBSERVATION |= {"show_plots", "save_plots", "save_final_plot", "save_animation"}


class ResultError(ValueError):
    """A result file cannot be read. The message is one line that names file and cause."""


def read_result(path: Path) -> Run:
    """The run that a result file describes, without the padding of a diverged one."""
    try:
        return _as_run(path, _load(path))
    except OSError as error:
        raise ResultError(f"{path}: cannot be read: {error.strerror or error}") from error
    except (RecursionError, OverflowError):
        raise ResultError(f"{path}: holds a value that is too large or too deep") from None
    except ValueError as error:
        raise ResultError(f"{path}: {error}") from None


def _load(path: Path) -> dict[str, Any]:
    text = read_text(path).content
    if not text.strip():
        raise ValueError("is empty")
    try:
        result = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: is cut off or not JSON ({error.msg})") from None
    if not isinstance(result, dict):
        raise ValueError("not a result file: it is not one JSON object")
    return result


def _as_run(path: Path, result: dict[str, Any]) -> Run:
    problem, name = _field(result, "testproblem", str), _field(result, "optimizer_name", str)
    epochs = _field(result, "num_epochs", int)
    curves = {key: _curve(result, listed) for key, listed in _LISTS.items() if result.get(listed)}
    if not (losses := [curves[key] for key in LOSSES if key in curves]):
        raise ValueError("has no train_losses, valid_losses or test_losses")
    if len(lengths := {len(curve) for curve in curves.values()}) > 1:
        raise ValueError(f"its lists by epoch differ in length: {min(lengths)} and {max(lengths)}")

    # Only DeepOBS pads, and it never writes the mark.
    is_marked = "diverged" in result and _field(result, "diverged", bool)
    real = len(losses[0]) if "diverged" in result else _length_without_padding(losses)
    diverged = is_marked or real < len(losses[0]) or not all(np.isfinite(c[-1]) for c in losses)
    if not diverged and real != epochs + 1:
        raise ValueError(f"its lists hold {real} values, where {epochs} epochs give {epochs + 1}")
    # Zeros throughout stand for a problem without an accuracy.
    curves = {key: c[:real] for key, c in curves.items() if key not in ACCURACIES or c.any()}
    return Run(
        path,
        name,
        {key: float(curve[-1]) for key, curve in curves.items()},
        diverged,
        problem,
        _field(result, "random_seed", int),
        curves,
        _hyperparameters(result),
    )


def _field(result: dict[str, Any], key: str, kind: type) -> Any:
    if key not in result:
        raise ValueError(f'not a result file: it has no "{key}"')
    value = result[key]
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    if kind is str and type(value) is str:
        return unicodedata.normalize("NFC", value).strip()
    if type(value) is not kind:
        expected = {str: "text", int: "a whole number", bool: "true or false", dict: "an object"}
        raise ValueError(f'"{key}" must be {expected[kind]}, not {json.dumps(value)[:40]}')
    return value


def _curve(result: dict[str, Any], key: str) -> Array:
    if not isinstance(values := result[key], list):
        raise ValueError(f'"{key}" must be a list of numbers')
    values = restore_non_finite(values)
    for value in values:
        # Tools that insist on strict JSON turn NaN into null.
        if value is not None and type(value) not in (int, float):
            raise ValueError(f'"{key}" holds {json.dumps(value)[:40]}, which is not a number')
    curve = np.array(values, dtype=float)
    if key.endswith("accuracies") and (outside := curve[(curve < 0) | (curve > 1)]).size:
        raise ValueError(f'"{key}" holds {outside[0]:g}, which is not a fraction from 0 to 1')
    return curve


def _length_without_padding(losses: list[Array]) -> int:
    """DeepOBS fills up a diverged run with its initial values, which no real epoch repeats."""
    table = np.array(losses)
    return int(np.flatnonzero((table != table[:, :1]).any(axis=0)).max(initial=0)) + 1


def _hyperparameters(result: dict[str, Any]) -> dict[str, Any]:
    """Those of the optimizer first, then those of the run."""
    found = dict(_field(result, "optimizer_hyperparams", dict))
    if result.get("training_params") is not None:
        training = _field(result, "training_params", dict)
        found |= {name: value for name, value in training.items() if name not in _OBSERVATION}
    found["l2_reg"] = result.get("l2_reg", result.get("weight_decay"))
    found |= {name: _field(result, name, int) for name in ("batch_size", "num_epochs")}
    return {name: value for name, value in found.items() if value is not None}
