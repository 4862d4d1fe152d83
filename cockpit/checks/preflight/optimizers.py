"""The user's optimizer: its rate, how high a schedule takes that, and a copy for a twin."""

import copy
import gc
import inspect
from collections import OrderedDict
from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from cockpit.capture.reachable import is_a
from cockpit.capture.snapshot import Copies
from cockpit.capture.wrappers import learning_rates
from cockpit.errors import Skip

_STEPS = sorted({round(1.05**power) - 1 for power in range(260)})


def configured_rate(optimizer: Optimizer) -> float:
    """The highest rate of any group, as it stands."""
    if any(rate is None for rate in learning_rates(optimizer)):
        raise Skip(f"{type(optimizer).__name__} has no learning rate", expected=True)
    return max(map(float, learning_rates(optimizer)))


def is_scheduled(optimizer: Optimizer) -> bool:
    return any("initial_lr" in group for group in optimizer.param_groups)


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def optimizer_for(copies: Copies, optimizer: Optimizer, rate: float | None) -> Optimizer:
    """A copy with the same state, whose fastest group runs at `rate`. Groups keep their ratios."""
    for weight in chain(*(group["params"] for group in optimizer.param_groups)):
        copies.weight(weight)
    own = _copied(optimizer, dict(copies.made))
    if rate is not None:
        rates = list(map(float, learning_rates(own)))
        if not any(rates):  # A warm-up starts at zero.
            rates = [float(group.get("initial_lr", 0)) or 1.0 for group in own.param_groups]
        for group, share in zip(own.param_groups, rates, strict=True):
            value, held = rate * (share / max(rates)), group["lr"]
            group["lr"] = held.new_tensor(value) if isinstance(held, Tensor) else value
    return own


def _copied(optimizer: Optimizer, memo: dict[int, Any]) -> Optimizer:
    """`deepcopy` alone would drop every attribute but the state, the groups and the defaults."""
    kind = type(optimizer)
    own = memo[id(optimizer)] = object.__new__(kind)
    for value in vars(optimizer).values():
        for inner in value if isinstance(value, (list, tuple)) else [value]:
            if isinstance(inner, Optimizer) and id(inner) not in memo:
                _copied(inner, memo)
    for name, value in vars(optimizer).items():
        # A scheduler replaces `step` with a function that steps the original.
        if callable(value) and callable(getattr(kind, name, None)):
            continue
        is_hooks = name.startswith("_optimizer_") and name.endswith("_hooks")
        vars(own)[name] = OrderedDict() if is_hooks else copy.deepcopy(value, memo)
    return own


def peak_rate(optimizer: Optimizer) -> float | None:
    """The configured rate if there is no scheduler. None if the scheduler is of unknown kind."""
    peak = configured_rate(optimizer)
    if not is_scheduled(optimizer):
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
