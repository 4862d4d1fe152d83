"""Helpers that examine a tensor, a model or the process, for the prompt and the notebook.

Each probe logs its result to the logger `cockpit.probes`, and returns it.
"""

from cockpit.checks.moments import Summary
from cockpit.checks.nan_tracer import NanReport
from cockpit.probes.breakpoints import break_if
from cockpit.probes.gradient_health import Gradients, gradients
from cockpit.probes.layer_shapes import Shapes, shapes
from cockpit.probes.memory_use import Memory, MemoryGrowth, memory, memory_growth
from cockpit.probes.nan_origin import find_nan
from cockpit.probes.placement import Devices, devices
from cockpit.probes.summaries import Summaries, summary
from cockpit.probes.timing import Timer, timer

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
