"""How high a schedule will take the learning rate."""

import gc
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from cockpit.capture.reachable import is_a
from cockpit.checks.preflight.optimizers import configured_rate

_STEPS = sorted({round(1.05**power) - 1 for power in range(260)})


def peak_rate(optimizer: Optimizer) -> float | None:
    """The configured rate if there is no scheduler. None if the scheduler is of unknown kind."""
    groups, peak = optimizer.param_groups, configured_rate(optimizer)
    if not any("initial_lr" in group for group in groups):
        return peak
    # An optimizer does not know its schedulers.
    found = (value for value in gc.get_objects() if is_a(value, lr_scheduler.LRScheduler))
    schedulers = [s for s in found if vars(s).get("optimizer") is optimizer]
    if not schedulers or any(type(s).__module__ != lr_scheduler.__name__ for s in schedulers):
        return None
    if any(optimizer.state.values()):  # Training is under way, and the peak may be past.
        return None
    try:
        return max(peak, *(float(rate) for s in schedulers for rate in _peaks(s)))
    except Exception:
        return None


def _peaks(scheduler: Any) -> list[Any]:
    if isinstance(scheduler, lr_scheduler.LambdaLR):
        pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
        return [base * _first_peak(factor) for base, factor in pairs]
    if isinstance(scheduler, lr_scheduler.CyclicLR):
        return list(scheduler.max_lrs)
    return [group.get("max_lr", group["initial_lr"]) for group in scheduler.optimizer.param_groups]


def _first_peak(factor: Any) -> float:
    """Past the planned end of training, a schedule's formula may give anything."""
    highest = 0.0
    for step in _STEPS:
        if (value := factor(step)) < highest:
            break
        highest = value
    return highest
