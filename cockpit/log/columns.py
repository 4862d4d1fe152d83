"""A log's rows by step, turned into columns by name."""

from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any

from cockpit.log.keys import BY_TENSOR, NOT_BY_TENSOR
from cockpit.log.values import is_numbers

Table = dict[int, dict[str, Any]]
"""`{step: {key: value}}`."""

Column = dict[int, Any]
"""`{step: value}`, sorted by step."""

ParametersAt = Callable[[int], list[dict[str, Any]]]


def columns_of(table: Table) -> dict[str, Column]:
    """One column per key, in the order of first appearance."""
    columns: dict[str, Column] = defaultdict(dict)
    for step in sorted(table):
        for key, value in table[step].items():
            columns[key][step] = value
    return dict(columns)


def spread_columns(values: Table, metrics: Table, parameters_at: ParametersAt) -> dict[str, Column]:
    """Quantities, then metrics, under distinct names, with a column for each tensor of a list."""
    columns: dict[str, Column] = {}
    for key, column in columns_of(values).items():
        by_tensor = _is_by_tensor(key, column, parameters_at)
        parts = _spread(key, column, parameters_at) if by_tensor else {key: column}
        for name, part in parts.items():
            columns[free_name(name, "values", columns)] = part
    for key, column in columns_of(metrics).items():
        columns[free_name(key, "metrics", columns)] = column
    return columns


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
