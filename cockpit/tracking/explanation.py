"""Say which engine serves what, and why."""

from collections.abc import Sequence

from cockpit.engines.answers import Engines
from cockpit.engines.curvature import HessianDiagonal, HessianTrace
from cockpit.engines.planner import EngineChoice
from cockpit.log import Log
from cockpit.quantities.base import Quantity, as_need
from cockpit.text import table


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


def explain(quantities: Sequence[Quantity], engines: Engines, log: Log) -> Explanation:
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
    return Explanation("\n".join(lines))
