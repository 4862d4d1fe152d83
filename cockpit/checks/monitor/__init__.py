"""Watch the structure of the training steps, and diagnose the run as it goes."""

from cockpit.checks.monitor.monitor import Monitor, check_options
from cockpit.checks.monitor.nan_case import NanCase

__all__ = ["Monitor", "NanCase", "check_options"]
