"""Logs of the 2020 Cockpit and of cockpit-for-pytorch 1.0, as today's records.

Both are one object, `{"<step>": {name: value}}`, with quantities and metrics side by side. The
first has today's keys. The second has class names, and wraps arrays in `{"__ndarray__": ...}`.
"""

import re
from typing import Any

from cockpit.log.columns import NUMERIC
from cockpit.log.records import Record, decode

_KEY_OF_CLASS = {
    "Alpha": "alpha",
    "CABS": "cabs",
    "Distance": "d2init",
    "EarlyStopping": "early_stopping",
    "GradNorm": "grad_norm",
    "HessMaxEV": "max_ev",
    "HessTrace": "trace",
    "InnerTest": "inner_product_test",
    "Loss": "mini_batch_loss",
    "MeanGSNR": "mean_gsnr",
    "NormTest": "norm_test",
    "OrthoTest": "orthogonality_test",
    "Parameters": "params",
    "TICDiag": "tic_diag",
    "TICTrace": "tic_trace",
    "Time": "time",
    "UpdateSize": "update_size",
}
_QUANTITIES = NUMERIC | {"params", "param_groups"}
_USUAL_METRIC = re.compile(r"epoch_count|learning_rate|(train|valid|test)_(loss|accuracy)")
_STEP = re.compile(r"[0-9]{1,18}")


def is_step(name: str) -> bool:
    return _STEP.fullmatch(name) is not None


def is_from_cockpit(record: Record) -> bool:
    """Whether a converted record holds a name that marks its file as a Cockpit log."""
    quantities = {*record["values"], *record["notes"]}
    return bool(quantities & _QUANTITIES) or any(map(_USUAL_METRIC.fullmatch, record["metrics"]))


def convert(step: str, entries: Any) -> Record:
    """The record for one member of an older log. Raises ValueError if it is none."""
    if not is_step(step):
        raise ValueError(f'"{step[:40]}" is not a step number')
    if not isinstance(entries, dict):
        raise ValueError(f"step {step} must hold an object")
    values, notes, metrics = {}, {}, {}
    for name, wrapped in entries.items():
        key: str = _KEY_OF_CLASS.get(name) or name
        value = _unwrap(wrapped)
        if name in ("GradHist1d", "GradHist2d"):
            values.update(_histogram(name, value))
        elif _is_metric(key, value):
            metrics[key] = value
        elif value is None:
            notes[key] = {"skipped": "the log holds no value"}
        else:
            values[key] = value
    return decode({"step": int(step), "values": values, "notes": notes, "metrics": metrics})


def _is_metric(key: str, value: Any) -> bool:
    # A user's own quantity is logged under its class name, or is more than a number.
    return not (key in _QUANTITIES or key[:1].isupper() or isinstance(value, list | dict))


def _unwrap(value: Any) -> Any:
    if isinstance(value, dict):
        if "__ndarray__" in value:
            return value["__ndarray__"]
        return {key: _unwrap(item) for key, item in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_unwrap(item) for item in value]
    return value


def _histogram(name: str, histogram: Any, prefix: str = "") -> dict[str, Any]:
    match name, histogram:
        case "GradHist1d", {"hist": counts, "edges": edges}:
            values = {f"{prefix}hist_1d": counts, f"{prefix}edges": edges}
        case "GradHist2d", {"hist": counts, "edges": [x, y]}:
            values = {f"{prefix}hist_2d": counts, f"{prefix}x_edges": x, f"{prefix}y_edges": y}
        case _:
            raise ValueError(f'{name} must hold "hist" and "edges"')
    for tensor, part in histogram.items():
        if tensor.startswith("param_"):
            values.update(_histogram(name, part, f"{tensor}_"))
    return values
