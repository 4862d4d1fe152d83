"""A run in numbers: a few for the top of the page, and tables for the summary."""

import math
from datetime import timedelta
from typing import Any

import numpy as np

from cockpit.dashboard.wire import Json, value_text
from cockpit.instruments import Readings, Series
from cockpit.log.columns import non_finite_since, parameter_count
from cockpit.log.summary import key_range
from cockpit.text import counted, one_line, typeset

_MOST_ROWS = 1000


def headline(run: Readings) -> list[list[str]]:
    """Label, value and a remark for each of the figures that the log can give."""
    if not (steps := run.steps):
        return []
    epochs = run.series("epoch_count")
    reached = f"epoch {typeset(epochs.values[-1])}" if epochs else f"from {steps[0]:,}"
    facts = [["Step", f"{steps[-1]:,}", reached]]
    loss = _latest("Mini-batch loss", run.vital("loss"))
    facts += loss or _latest("Training loss", run.series("train_loss"))
    facts += _latest("Validation loss", run.series("valid_loss"))
    facts += _latest(
        "Validation accuracy", run.series("valid_accuracy"), highest=True, is_accuracy=True
    )
    facts += _latest("Gradient norm", run.vital("grad_norm"), highest=True)
    if rates := run.vital("learning_rate"):
        facts.append(["Learning rate", rates.readout, f"highest {typeset(rates.values.max())}"])
    times = run.series("time")
    if times and 0 < (seconds := times.values[-1] - times.values[0]) < 1e9:
        pace = f"{typeset((times.steps[-1] - times.steps[0]) / seconds)} steps a second"
        pace += f", to step {times.steps[-1]:,.0f}" if times.steps[-1] < steps[-1] else ""
        duration = f"{typeset(seconds, 2)} s" if seconds < 60 else timedelta(seconds=round(seconds))
        facts.append(["Duration", str(duration), pace])
    if tensors := run.log.meta.get("parameters"):
        size = parameter_count(tensors)
        facts.append(["Parameters", value_text(size), f"in {counted(len(tensors), 'tensor')}"])
    return facts


def tables(run: Readings) -> list[Json]:
    """Every key with its range, what was skipped and why, and the tracked tensors."""
    keys = [key for key in run.logged_keys if key != "time"]
    skips = [[one_line(key), one_line(run.skip_reason(key))] for key in run.skipped_keys]
    tensors = [
        [
            one_line(t["name"]),
            value_text(math.prod(t["shape"])),
            one_line(" × ".join(map(str, t["shape"]))),
        ]
        for t in run.log.meta.get("parameters", [])
    ]
    fixed = ("format", "version", "parameters")
    header = [
        [one_line(key), value_text(v, 600)] for key, v in run.log.meta.items() if key not in fixed
    ]
    noted = {"loss": run.remarks("mini_batch_loss")}
    vitals = [
        _range(key, run.vital(key).values.tolist(), noted.get(key, [])) for key in run.vital_keys
    ]
    logged = [_range(key, run.column(key)[1], run.remarks(key)) for key in keys]
    ranges = ["Key", "Steps", "First", "Last", "Lowest", "Highest", "Notes"]
    found = [
        ("Vitals", ranges, 5, vitals),
        ("Quantities and metrics", ranges, 5, logged),
        ("Never measured", ["Key", "Reason"], 0, skips),
        ("Tensors", ["Name", "Elements", "Shape"], 1, tensors),
        ("Header", ["Field", "Value"], 0, header),
    ]
    return [
        {"title": title, "columns": columns, "numeric": numeric, "rows": rows[:_MOST_ROWS]}
        | {"left_out": max(len(rows) - _MOST_ROWS, 0)}
        for title, columns, numeric, rows in found
        if rows
    ]


def _latest(
    label: str, series: Series, highest: bool = False, is_accuracy: bool = False
) -> list[list[str]]:
    if not series or (is_accuracy and not series.values.any()):
        return []
    is_share = is_accuracy and not (np.abs(series.values) > 1).any()

    def text(value: float) -> str:
        return f"{value:.1%}" if is_share and math.isfinite(value) else typeset(value)

    if (since := non_finite_since(series.steps.tolist(), series.values.tolist())) is not None:
        remark = f"not finite since step {since:,}"
    else:
        finite = series.where(np.isfinite(series.values))
        best = finite.values.argmax() if highest else finite.values.argmin()
        word = "highest" if highest else "lowest"
        remark = f"{word} {text(finite.values[best])} at {finite.steps[best]:,.0f}"
    return [[label, text(series.values[-1]), remark]]


def _range(key: str, values: list[Any], notes: list[str]) -> list[str]:
    *cells, remark = key_range(key, values, lambda value: value_text(value, 40))
    return [one_line(key), *cells, one_line("; ".join(filter(None, [remark, *notes])))]
