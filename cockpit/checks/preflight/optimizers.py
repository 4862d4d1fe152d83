"""The user's optimizer: its learning rate, and a copy that steps a twin's weights."""

import copy
import inspect
from collections import OrderedDict
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from cockpit.capture.wrappers import learning_rates
from cockpit.checks.preflight.twin import Twin
from cockpit.errors import Skip


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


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


def optimizer_for(twin: Twin, optimizer: Optimizer, rate: float | None) -> Optimizer:
    """A copy with the same state, whose fastest group runs at `rate`. Groups keep their ratios."""
    for weight in weights_of(optimizer):
        twin.copies.weight(weight)
    own = _copied(optimizer, dict(twin.copies.made))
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
