"""Practice on a broken training run, for a person or a program. See docs/drills.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cockpit.drills.errors import DrillError

if TYPE_CHECKING:
    from cockpit.drills.baseline import play_baseline
    from cockpit.drills.drill import Drill

__all__ = ["Drill", "DrillError", "play_baseline"]

# Loaded on first use, so that the command line starts without torch.
_HOMES = {"Drill": "cockpit.drills.drill", "play_baseline": "cockpit.drills.baseline"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cockpit.drills' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
