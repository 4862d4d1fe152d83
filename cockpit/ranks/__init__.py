"""Merge what the ranks of a data-parallel job have measured. See docs/distributed.md."""

from cockpit.ranks.job import join_job, without_ddp
from cockpit.ranks.team import Ranks

__all__ = ["Ranks", "join_job", "without_ddp"]
