"""Follow every batch: the spikes that it is part of, and the losses of its examples."""

from cockpit.checks.batches.identity import row_ids
from cockpit.checks.batches.listener import Batches

__all__ = ["Batches", "row_ids"]
