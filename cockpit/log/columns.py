"""A log's rows by step as columns by name, and what is known of Cockpit's own keys."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Reversible
from typing import Any

from cockpit.log.values import is_numbers

TOTALS: dict[str, tuple[str, Callable[[list[float]], float]]] = {
    "trace": ("sum", lambda parts: sum(parts, 0.0)),
    **dict.fromkeys(("grad_norm", "d2init", "update_size"), ("norm", lambda x: math.hypot(*x))),
}
"""What makes the total of a list by tensor, and its name."""

BY_TENSOR = frozenset({*TOTALS, "update_ratio"})
"""Lists with one number for each tracked tensor."""

NOT_BY_TENSOR = re.compile(r"(param_\d+_)?(hist_1d|(x_|y_)?edges)|top_samples")
"""Lists that have as many items as there are tensors only by chance."""

NUMERIC = BY_TENSOR | {
    *("mini_batch_loss", "time", "alpha", "noise_scale"),
    *("norm_test", "inner_product_test", "orthogonality_test"),
    *("hist_1d", "edges", "hist_2d", "x_edges", "y_edges"),
    *("max_ev", "tic_diag", "tic_trace", "mean_gsnr", "cabs", "early_stopping"),
    *("batch_sharpness", "stability"),
}
"""Numbers, or lists of numbers."""

Table = dict[int, dict[str, Any]]
"""`{step: {key: value}}`."""

Column = dict[int, Any]
"""`{step: value}`, sorted by step."""

ParametersAt = Callable[[int], list[dict[str, Any]]]

_RECENT_SHARE = 0.02


def columns_of(table: Table) -> dict[str, Column]:
    """One column per key, in the order of first appearance."""
    columns: dict[str, Column] = defaultdict(dict)
    for step in sorted(table):
        for key, value in table[step].items():
            columns[key][step] = value
    return dict(columns)


def spread_columns(
    vitals: Mapping[str, tuple[list[int], list[Any]]],
    values: Table,
    metrics: Table,
    parameters_at: ParametersAt,
) -> dict[str, Column]:
    """Quantities, metrics, then vitals, under distinct names, with a column for each tensor."""
    columns = {key: dict(zip(*series, strict=True)) for key, series in vitals.items() if series[0]}

    def add(name: str, prefix: str, column: Column) -> None:
        # The learning rate of a tracked step is a metric too, and needs no second column.
        if name not in vitals or not column.items() <= columns.get(name, {}).items():
            columns[free_name(name, prefix, columns)] = column

    for key, column in columns_of(values).items():
        by_tensor = _is_by_tensor(key, column, parameters_at)
        parts = _spread(key, column, parameters_at) if by_tensor else {key: column}
        for name, part in parts.items():
            add(name, "values", part)
    for key, column in columns_of(metrics).items():
        add(key, "metrics", column)
    return dict(sorted(columns.items(), key=lambda named: named[0] in vitals))


def non_finite_since(steps: Reversible[float], values: Reversible[float]) -> int | None:
    """The step from which no value is finite any more. None if the last one is."""
    first = None
    for step, value in zip(reversed(steps), reversed(values), strict=True):
        if abs(value) < math.inf:
            break
        first = int(step)
    return first


def is_recent(step: float, first: float, last: float) -> bool:
    """Whether a value from `step` may stand for the end of a run from `first` to `last`."""
    # What follows an update is logged at the step before the last.
    return last - step <= max(1, _RECENT_SHARE * (last - first))


def parameter_count(parameters: list[dict[str, Any]]) -> int:
    return sum(math.prod(parameter.get("shape") or ()) for parameter in parameters)


def free_name(name: str, prefix: str, taken: Container[str]) -> str:
    """`name`, or `prefix/name` where another column has it."""
    while name == "step" or name in taken:
        name = f"{prefix}/{name}"
    return name


def _is_by_tensor(key: str, column: Column, parameters_at: ParametersAt) -> bool:
    if NOT_BY_TENSOR.fullmatch(key):
        return False
    return all(
        is_numbers(value) and (key in BY_TENSOR or len(value) == len(parameters_at(step)) > 0)
        for step, value in column.items()
    )


def _spread(key: str, column: Column, parameters_at: ParametersAt) -> dict[str, Column]:
    parts: dict[str, Column] = defaultdict(dict)
    for step, numbers in column.items():
        names = [parameter["name"] for parameter in parameters_at(step)]
        if not len(numbers) == len(names) == len(set(names)):
            names = [str(position) for position in range(len(numbers))]
        for name, number in zip(names, numbers, strict=True):
            parts[name][step] = number
    return {f"{key}/{name}": part for name, part in parts.items()}
