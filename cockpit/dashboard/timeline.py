"""The history of a run: a lane for each kind of event, and the events as rows of text."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from cockpit.dashboard.wire import Json, value_text
from cockpit.instruments import Axis, Chart, Instrument, NothingToShow, Points, Readings
from cockpit.instruments.findings import SEVERITY_STYLES
from cockpit.instruments.marks import Array, Symbol
from cockpit.instruments.palette import BLUE, GREEN, GREY, ORANGE, PURPLE, RED
from cockpit.instruments.series import buckets
from cockpit.instruments.spikes import SPIKE_STYLES, spike_label
from cockpit.log import Log
from cockpit.text import one_line

_STYLES: dict[str, tuple[str, Symbol]] = {
    **{f"finding: {severity}": style for severity, style in SEVERITY_STYLES.items()},
    **SPIKE_STYLES,
    "checkpoint": (PURPLE, "square"),
    "evaluation: validation": (ORANGE, "up"),
    "evaluation: test": (GREEN, "up"),
    "evaluation: train": (BLUE, "up"),
    "early stopping": (GREY, "down"),
    "stopped early": (RED, "cross"),
}
_MOST_LANES = 16
_MOST_MARKS = 300
_OTHER = "other"

Event = dict[str, Any]


class Timeline(Instrument):
    """When each kind of event happened. Thinning never drops a lone one."""

    name = "events:timeline"
    title = "Timeline"

    def prepare(self, run: Readings) -> Chart:
        if not (lanes := _lanes(run.log)):
            raise NothingToShow("No events. Record some with cockpit.events or cockpit.evaluating.")
        marks = []
        for row, (lane, events) in enumerate(lanes.items()):
            steps = np.unique([float(event["step"]) for _, event in events])
            steps = steps[np.union1d(buckets(steps, _MOST_MARKS, run.log_steps), [len(steps) - 1])]
            color, symbol = _STYLES.get(lane, (BLUE, "circle"))
            size = 7 if len(steps) < 40 else 4.5
            marks.append(Points(steps, 0 * steps + row, color=color, symbol=symbol, size=size))
        rows = Axis(limits=(len(lanes) - 0.4, -0.6), names=tuple(lanes))
        across = step_axis_with(run, np.concatenate([mark.x for mark in marks]))
        return Chart(marks, across, rows)


def step_axis_with(run: Readings, steps: Array) -> Axis:
    """The axis of all other instruments, unless it would leave out some of `steps`."""
    axis = run.step_axis
    if axis.ends[0] <= steps.min() and steps.max() <= axis.ends[1]:
        return axis
    return replace(axis, limits=None).fitted(np.append(steps, run.steps), margin=0.02)


def events_json(log: Log, most: int) -> Json:
    """The last `most` events of each lane. They go by number, so that only new ones are sent."""
    lanes = _lanes(log)
    rows = {
        str(position): _row(lane, event)
        for lane, events in lanes.items()
        for position, event in events[-most:]
    }
    return {"counts": [[lane, len(events)] for lane, events in lanes.items()], "rows": rows}


def event_steps(log: Log) -> Json:
    """The step of every event, by lane, from which a report counts those on display."""
    return {lane: [event["step"] for _, event in events] for lane, events in _lanes(log).items()}


def _lanes(log: Log) -> dict[str, list[tuple[int, Event]]]:
    found: dict[str, list[tuple[int, Event]]] = defaultdict(list)
    for position, finding in enumerate(log.findings):
        if finding.get("step") is not None:
            data = {key: finding.get(key) for key in ("code", "where")}
            event = {"step": finding["step"], "data": data}
            found[f"finding: {one_line(finding['severity'])}"].append((-1 - position, event))
    for position, event in enumerate(log.events):
        lane = _lane(event)
        found[lane if lane in found or len(found) < _MOST_LANES else _OTHER].append(
            (position, event)
        )
    order = list(_STYLES)
    return dict(sorted(found.items(), key=lambda f: order.index(f[0]) if f[0] in order else 99))


def _lane(event: Event) -> str:
    kind, data = event["event"], event["data"]
    if kind == "evaluation" and isinstance(data.get("phase"), str):
        kind = f"evaluation: {data['phase']}"
    elif kind == "spike":
        kind = spike_label(event)
    elif kind == "early_stopping" and data.get("stopped"):
        kind = "stopped early"
    return kind.replace("_", " ")[:60]


def _row(lane: str, event: Event) -> Json:
    data = {key: value for key, value in event["data"].items() if value is not None}
    epoch = value_text(data.pop("epoch")) if "epoch" in data else ""
    if data.get("rank") == 0:
        del data["rank"]
    if lane in SPIKE_STYLES and "why" in data:  # It has a table of its own.
        data = {"why": data["why"]}
    if lane == _OTHER:
        data = {"kind": event["event"], **data}
    details = [[one_line(key), value_text(value, 300)] for key, value in list(data.items())[:20]]
    return {"step": event["step"], "epoch": epoch, "lane": lane, "details": details}
