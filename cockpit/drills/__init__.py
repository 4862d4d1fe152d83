"""Practice on a broken training run, for a person or a program. See docs/drills.md."""

from cockpit.drills.baseline import play_baseline
from cockpit.drills.drill import Drill
from cockpit.drills.recipe import DrillError

__all__ = ["Drill", "DrillError", "play_baseline"]
