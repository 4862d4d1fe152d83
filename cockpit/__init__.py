"""Cockpit: a visual and statistical debugger for deep learning in PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cockpit.advice import advise
    from cockpit.checks.batches import row_ids
    from cockpit.checks.preflight import preflight
    from cockpit.cockpit import Cockpit
    from cockpit.diagnosis import Finding, FindingError, diagnose
    from cockpit.errors import CockpitWarning
    from cockpit.integrations.watch.entry import watch
    from cockpit.log import Log, LogError, read_log
    from cockpit.plotter import CockpitPlotter

__version__ = "0.1.0"
__all__ = [
    "Cockpit",
    "CockpitPlotter",
    "CockpitWarning",
    "Finding",
    "FindingError",
    "Log",
    "LogError",
    "advise",
    "diagnose",
    "preflight",
    "read_log",
    "row_ids",
    "watch",
]

# Loaded on first use, so that replotting a log does not import torch.
_HOMES = {
    "Cockpit": "cockpit.cockpit",
    "CockpitPlotter": "cockpit.plotter",
    "CockpitWarning": "cockpit.errors",
    "Finding": "cockpit.diagnosis",
    "FindingError": "cockpit.diagnosis",
    "Log": "cockpit.log",
    "LogError": "cockpit.log",
    "advise": "cockpit.advice",
    "diagnose": "cockpit.diagnosis",
    "preflight": "cockpit.checks.preflight",
    "read_log": "cockpit.log",
    "row_ids": "cockpit.checks.batches",
    "watch": "cockpit.integrations.watch.entry",
}
_MODULES = ("dashboard", "probes", "quantities", "schedules")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'cockpit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_MODULES})
