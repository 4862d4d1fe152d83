"""A stretch of a run, from which instruments prepare the detail that thinning has left out."""

from bisect import bisect_left, bisect_right
from copy import copy

from cockpit.dashboard.view_request import Window
from cockpit.instruments import Readings
from cockpit.log import Log

_TABLES = ("steps", "metrics", "notes", "observations")


def frozen(log: Log) -> Log:
    """A copy that later steps do not reach. It shares their values."""
    still = copy(log)
    for name in (*_TABLES, "events", "findings", "meta"):
        setattr(still, name, copy(getattr(log, name)))
    return still


def excerpt(run: Readings, window: Window) -> Log:
    """The steps in `window`, and each key's nearest value on either side, so that lines go on."""
    first, last = window
    part = copy(run.log)
    for name in _TABLES:
        rows = getattr(run.log, name).items()
        setattr(part, name, {step: row for step, row in rows if first <= step <= last})
    part.events = [event for event in run.log.events if first <= event["step"] <= last]
    part.findings = [finding for finding in run.findings if first <= (finding["step"] or 0) <= last]
    for key in run.logged_keys:
        steps = run.column(key)[0]
        before, after = bisect_left(steps, first), bisect_right(steps, last)
        for step in (*steps[max(before - 1, 0) : before], *steps[after : after + 1]):
            for name in _TABLES:
                if key in (row := getattr(run.log, name).get(step, ())):
                    getattr(part, name).setdefault(step, {})[key] = row[key]
    return part
