"""Observation is timed, and never the cause of a crash."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch

from cockpit.capture.calls import autocast
from cockpit.capture.fsdp import without_collectives
from cockpit.errors import reason_of
from cockpit.meter import FIXED, Meter

logger = logging.getLogger("cockpit.diagnosis")


@cache
def _kinds() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    kinds = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    return list(filter(torch.amp.is_autocast_available, kinds))


class Guard:
    """Runs a named part of the work without gradients or autocast. One that fails gives None.

    Attributes:
        failures: The reasons that are not in the log yet, by part.
    """

    def __init__(self, meter: Meter, strict: bool, announce: bool) -> None:
        self.failures: dict[str, str] = {}
        self.is_on_shards = False
        self._meter, self._strict, self._announce = meter, strict, announce
        self._failed: set[str] = set()

    def __call__(self, part: str, work: Callable[..., Any], *arguments: Any) -> Any:
        casting = {kind: None for kind in _kinds() if torch.is_autocast_enabled(kind)}
        try:
            alone = without_collectives() if self.is_on_shards else nullcontext()
            with self._meter(FIXED), torch.no_grad(), autocast(dict(casting)), alone:
                return work(*arguments)
        except Exception as error:
            # Many a sound model cannot be run twice, and the observation stands without that.
            if self._strict and part != "rerun":
                raise
            if part not in self._failed:
                self._failed.add(part)
                self.failures[part] = reason_of(error)
                level = logging.WARNING if self._announce and part != "rerun" else logging.DEBUG
                logger.log(level, "Cockpit diagnoses without the %s: %s", part, reason_of(error))
            return None
