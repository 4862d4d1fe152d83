"""Quick looks at a tensor, a model or the process, for the prompt and the notebook.

Each probe logs its result to the logger `cockpit.probes`, and returns it.
"""

from cockpit.checks.probes.breakpoints import break_if
from cockpit.checks.probes.gradient_health import Gradients, gradients
from cockpit.checks.probes.layer_shapes import Shapes, shapes
from cockpit.checks.probes.memory_use import Memory, MemoryGrowth, memory, memory_growth
from cockpit.checks.probes.nan_origin import NanReport, find_nan
from cockpit.checks.probes.placement import Devices, devices
from cockpit.checks.probes.summaries import Summaries, Summary, summary
from cockpit.checks.probes.timing import Timer, timer

__all__ = [
    "Devices",
    "Gradients",
    "Memory",
    "MemoryGrowth",
    "NanReport",
    "Shapes",
    "Summaries",
    "Summary",
    "Timer",
    "break_if",
    "devices",
    "find_nan",
    "gradients",
    "memory",
    "memory_growth",
    "shapes",
    "summary",
    "timer",
]
