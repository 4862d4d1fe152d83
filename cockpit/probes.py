"""Quick looks at a tensor, a model or the process. See docs/probes.md."""

from cockpit.checks import probes as _probes
from cockpit.checks.probes import *  # noqa: F403

__all__ = [*_probes.__all__]
