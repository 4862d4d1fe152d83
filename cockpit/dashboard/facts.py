"""A run in numbers: a few for the top of the page, and tables for the summary."""

import math
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np

from cockpit.dashboard.wire import LONGEST_TEXT, Json, value_text
from cockpit.instruments import Readings, Series
from cockpit.log import Log
from cockpit.log.columns import non_finite_since, parameter_count
from cockpit.log.summary import duration, key_range
from cockpit.text import as_of, counted, one_line, typeset

_MOST_ROWS = 1000


def span(run: Readings) -> list[int] | None:
    """The first and the last step of which the log has any record."""
    log = run.log
    steps = [*run.steps, *log.observations, *(event["step"] for event in log.events)]
    return [min(steps), max(steps)] if steps else None


def headline(run: Readings) -> list[list[str]]:
    """Label, value and a remark for each of the figures that the log can give."""
    if not (steps := span(run)):
        return []
    epochs = run.series("epoch_count")
    reached = f"epoch {typeset(epochs.values[-1])}" if epochs else f"from {steps[0]:,}"
    facts = [["Step", f"{steps[-1]:,}", reached]]
    loss = _latest(run, "Mini-batch loss", run.vital("loss"))
    facts += loss or _latest(run, "Training loss", run.series("train_loss"))
    facts += _latest(run, "Validation loss", run.series("valid_loss"))
    facts += _latest(
        run, "Validation accuracy", run.series("valid_accuracy"), highest=True, is_accuracy=True
    )
    facts += _latest(run, "Gradient norm", run.vital("grad_norm"), highest=True)
    if rates := run.vital("learning_rate"):
        facts.append(
            _tile(
                run, "Learning rate", rates, rates.readout, f"highest {typeset(rates.values.max())}"
            )
        )
    if (timed := duration(run.log)) and (seconds := timed.seconds):
        pace = f"{typeset(timed.steps / seconds)} steps a second"
        pace += f", to step {timed.until:,}" if timed.until < steps[-1] else ""
        pace += ", without pauses" if any(run.log.resumed_at) else ""
        spent = f"{typeset(seconds, 2)} s" if seconds < 60 else timedelta(seconds=round(seconds))
        facts.append(["Duration", str(spent), pace])
    if tensors := run.log.meta.get("parameters"):
        size = parameter_count(tensors)
        facts.append(["Parameters", value_text(size), f"in {counted(len(tensors), 'tensor')}"])
    return facts


def tables(run: Readings) -> list[Json]:
    """Every key with its range, the run's history, what was skipped and why, and the tensors."""
    keys = [key for key in run.logged_keys if key != "time"]
    skips = [
        [one_line(key), one_line(run.skip_reason(key), LONGEST_TEXT)] for key in run.skipped_keys
    ]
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
        _range(run, key, series.steps.tolist(), series.values.tolist(), noted.get(key, []))
        for key in run.vital_keys
        for series in [run.vital(key)]
    ]
    logged = [_range(run, key, *run.column(key), run.remarks(key)) for key in keys]
    ranges = ["Key", "Steps", "First", "Last", "Lowest", "Highest", "Notes"]
    found = [
        ("Vitals", ranges, 5, vitals),
        ("Quantities and metrics", ranges, 5, logged),
        *_history(run.log),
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


def _history(log: Log) -> list[tuple[str, list[str], int, list[list[str]]]]:
    """The batches of each phase, the latest check of each early stopping, and the checkpoints."""

    def latest_first(kind: str, *keys: str) -> list[list[str]]:
        events = [{**e["data"], "step": e["step"]} for e in log.events if e["event"] == kind]
        return [
            ["" if event.get(key) is None else value_text(event[key], 300) for key in keys]
            for event in reversed(events)
        ]

    notes = {"training": "trained on", "train": "evaluation on the training data"}
    batches = [[one_line(p), f"{n:,}", notes.get(p, "")] for p, n in log.batches_seen().items()]
    checks: dict[str, list[str]] = {}
    state = ("monitor", "step", "current", "best", "wait", "patience", "stopped")
    for row in latest_first("early_stopping", *state):
        checks.setdefault(row[0], row)
    saved = latest_first("checkpoint", "path", "step", "epoch", "score", "monitor")
    stopping = ["Monitor", "Last check", "Value", "Best", "Waited", "Patience", "Stopped"]
    return [
        ("Batches per phase", ["Phase", "Batches", "Notes"], 1, batches),
        ("Early stopping", stopping, 5, list(checks.values())),
        ("Checkpoints", ["Path", "Step", "Epoch", "Score", "Monitor"], 3, saved),
    ]


def _latest(
    run: Readings, label: str, series: Series, highest: bool = False, is_accuracy: bool = False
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
    return [_tile(run, label, series, text(series.values[-1]), remark)]


def _tile(run: Readings, label: str, series: Series, value: str, remark: str) -> list[str]:
    step = series.steps[-1]
    return [label, value, remark if run.is_recent(step) else f"{as_of(step)}; {remark}"]


def _range(
    run: Readings, key: str, steps: list[int], values: list[Any], remarks: list[str]
) -> list[str]:
    column, span = dict(zip(steps, values, strict=True)), (run.steps[0], run.steps[-1])
    text = partial(value_text, longest=40)
    *cells, remark = key_range(key, column, dict(run.notes_on(key)), span, text)
    return [
        one_line(key),
        *cells,
        one_line("; ".join(filter(None, [remark, *remarks])), LONGEST_TEXT),
    ]
