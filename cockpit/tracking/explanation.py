"""Say which engine serves what and why, and where the time and the memory went."""

import math
from collections import Counter
from collections.abc import Hashable

from cockpit.engines.answers import Engines
from cockpit.engines.curvature import HessianDiagonal, HessianTrace
from cockpit.engines.planner import EngineChoice
from cockpit.log import Log
from cockpit.meter import CHECK, FIXED, SAMPLES, START, STEP
from cockpit.quantities.base import Quantity, as_need
from cockpit.text import counted, duration, listed, size, table
from cockpit.tracking.budget import account_of
from cockpit.tracking.footprint import Footprint
from cockpit.tracking.scheduler import Scheduler


class Explanation(str):
    """The text that was printed, which a prompt or a notebook need not show again."""

    def __repr__(self) -> str:
        return ""


def _last_skip(log: Log, key: str) -> str | None:
    """The reason, if the quantity was skipped when it was last due."""
    for step in sorted({*log.steps, *log.notes}, reverse=True):
        if key in log.steps.get(step, {}):
            return None
        if reason := log.notes.get(step, {}).get(key, {}).get("skipped"):
            return reason
    return "it has not been due yet"


def _curvature_service(quantity: Quantity, engines: Engines, log: Log) -> EngineChoice:
    if reason := _last_skip(log, quantity.key):
        return EngineChoice("none", reason)
    for need in map(as_need, quantity.needs):
        if isinstance(need, (HessianDiagonal, HessianTrace)):
            name = "trace" if isinstance(need, HessianTrace) else "diagonal"
            return engines.services.get(name, EngineChoice("none", "it has not been due yet"))
    return EngineChoice("autograd", "Hessian products on a replay")


def _table(title: str, rows: dict[str, EngineChoice]) -> str:
    titles = title, "engine".ljust(len("backpack")), "why"  # So that all tables have one layout.
    return table([titles, *((name, *service) for name, service in rows.items())])


_SHARED: dict[Hashable, str] = {
    FIXED: "every step: recording, the vitals and diagnosis",
    STEP: "tracked steps: copies of the weights, the gradient and the update",
    START: "once: loading Cockpit, and finding the model",
    CHECK: "once: the self-check",
    SAMPLES: "tracked steps: reading the graph, and the per-sample gradients",
}


def _time(scheduler: Scheduler, engines: Engines, log: Log) -> list[str]:
    users: dict[Hashable, list[str]] = {}
    for quantity in scheduler.quantities:
        for choice in filter(None, (quantity, quantity.fallback)):
            for account in (
                account_of(choice.key),
                *(as_need(need).account for need in choice.needs),
            ):
                users.setdefault(account, []).append(choice.key)
    counts = Counter(key for values in log.steps.values() for key in values)
    total, spent = sum(engines.meter.total.values()), Counter[str]()
    for account, seconds in engines.meter.total.items():
        keys = [key for key in dict.fromkeys(users.get(account, ())) if counts[key]]
        named = listed(f"{key} ({counted(counts[key], 'value')})" for key in keys)
        is_minor = seconds < total / 100 or not keys
        spent[_SHARED.get(account, "all else" if is_minor else named)] += seconds  # type: ignore[assignment]
    allowed = "a tenth and 10 s" if scheduler.share is None else f"{100 * scheduler.share:g}%"
    budget = (
        f" The budget is {allowed}."
        if any(scheduler.is_budgeted(q.key) for q in scheduler.quantities)
        else ""
    )
    rows = [(duration(seconds), what) for what, seconds in spent.most_common()]
    head = f"Cockpit took {duration(total)} beside {duration(scheduler.training)} of training."
    return [head + budget, *([table(rows, right={0})] if rows else [])]


def _memory(footprint: Footprint) -> list[str]:
    headroom, by_need = footprint.headroom, dict[float, list[str]]()
    for key, need in footprint.needs.items():
        by_need.setdefault(need, []).append(key)
    if not by_need:
        return []
    rise = max(headroom.own_peak - headroom.job_peak, 0)
    head = (
        f"The job's peak on {headroom.device} is {size(headroom.job_peak)}"
        f"{'' if headroom.is_known else ' at most'}, and Cockpit's was {size(rise)} above that. "
        + (
            f"It may take {size(footprint.share)}, half of what is free. "
            if footprint.share < math.inf
            else ""
        )
        + "Its forecasts:"
    )
    return ["", head, table([(size(n), listed(by_need[n])) for n in sorted(by_need)], right={0})]


def explain(scheduler: Scheduler, engines: Engines, footprint: Footprint, log: Log) -> Explanation:
    quantities = scheduler.quantities
    if engines.parameter_services:
        lines = [_table("parameter", engines.parameter_services)]
    else:
        per_sample = (q for q in quantities if q.wants.sample_gradients)
        reason = next((_last_skip(log, q.key) for q in per_sample), "no quantity needs them")
        lines = [f"No engine serves per-sample gradients: {reason}."]
    with_fallbacks = [q for quantity in quantities for q in (quantity, quantity.fallback) if q]
    curvature = {
        quantity.key: _curvature_service(quantity, engines, log)
        for quantity in with_fallbacks
        if quantity.wants.curvature and (quantity in quantities or log.series(quantity.key).steps)
    }
    if curvature:
        lines += ["", _table("quantity", curvature)]
    lines += ["", *_time(scheduler, engines, log), *_memory(footprint)]
    return Explanation("\n".join(lines))
