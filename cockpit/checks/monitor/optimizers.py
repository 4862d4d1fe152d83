"""An optimizer's constants as its dtype holds them, and where its schedulers stand."""

import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.optim import lr_scheduler

from cockpit.capture.wrappers import instances_of, parameters_of, unwrap_optimizer

_MOST_SEARCHES = 3
# These compute the rate afresh, and so discard what another scheduler has made of it.
_ABSOLUTE = (
    lr_scheduler.LambdaLR,
    lr_scheduler.OneCycleLR,
    lr_scheduler.CyclicLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
)
# A loop that reloads all the time, as in meta-learning, is not resuming.
_MOST_RELOADS = 3


def constants(optimizer: Any) -> dict[str, Any] | None:
    """Its kind, and those of its constants that the narrowest of its weights' dtypes loses."""
    groups = [(p.dtype, g) for g in optimizer.param_groups for p in g["params"] if p.requires_grad]
    floats = [pair for pair in groups if pair[0].is_floating_point]
    if not floats:
        return None
    dtype, group = max(floats, key=lambda pair: torch.finfo(pair[0]).eps)
    found: dict[str, Any] = {
        "kind": type(optimizer).__name__,
        "dtype": str(dtype).removeprefix("torch."),
    }
    eps, betas, decay = (group.get(key) for key in ("eps", "betas", "weight_decay"))
    lost = {}
    if isinstance(eps, (int, float)):
        # Where the squared gradient underflows, epsilon is all that the update is divided by.
        lost["eps"] = eps, eps < torch.finfo(dtype).tiny / 2
    states: Any = next(iter(optimizer.state.values()), {})
    squares = states.get("exp_avg_sq") if isinstance(states, dict) else None
    if betas and torch.is_tensor(squares) and squares.is_floating_point():
        lost["beta2"] = betas[1], 1 - float(betas[1]) < torch.finfo(squares.dtype).eps / 4
    if decay and dtype.itemsize <= 2:
        lost["weight_decay"] = decay, _peak(optimizer, group) * decay < torch.finfo(dtype).eps / 4
    found["decays"] = any(each.get("weight_decay") for _, each in floats)
    return found | {"lost": {name: float(v) for name, (v, is_lost) in lost.items() if is_lost}}


def _peak(optimizer: Any, group: dict[str, Any]) -> float:
    """The rate that the group was configured with."""
    rates = (group.get("max_lr"), group.get("initial_lr"), optimizer.defaults.get("lr"))
    return next((float(rate) for rate in rates if rate is not None), 0.0)


class Schedules:
    """An optimizer does not know its schedulers, so they are searched for."""

    def __init__(self) -> None:
        self.updates, self._searches = 0, _MOST_SEARCHES
        self._found: list[weakref.ref[Any]] = []
        self._first_rates: list[float] = []
        self._groups, self._reloads = weakref.WeakKeyDictionary[Any, Any](), 0
        self.stepping: weakref.WeakSet[Any] = weakref.WeakSet()

    def start_again(self) -> None:
        self._searches, self._found = _MOST_SEARCHES, []

    def has_reloaded(self, optimizer: Any) -> bool:
        """At each update. `load_state_dict` gives an optimizer a new list of groups."""
        groups, self._groups[optimizer] = self._groups.get(optimizer), optimizer.param_groups
        if has_reloaded := groups is not None and groups is not optimizer.param_groups:
            self._reloads += 1
            if has_reloaded := self._reloads <= _MOST_RELOADS:
                self.start_again()
        return has_reloaded

    def observe(self, optimizers: Collection[Any], may_search: bool) -> dict[str, Any] | None:
        if not (groups := [(o, group) for o in optimizers for group in o.param_groups]):
            return None
        schedulers = [s for reference in self._found if (s := reference()) is not None]
        # ReduceLROnPlateau leaves no mark, nor does a scheduler that holds another optimizer.
        rates = [float(group["lr"]) for _, group in groups if group.get("lr") is not None]
        self._first_rates = self._first_rates or rates
        is_scheduled = rates != self._first_rates or any("initial_lr" in g for _, g in groups)
        is_time = is_scheduled or (self._searches == _MOST_SEARCHES and self.updates >= 8)
        if is_time and not schedulers and may_search and self._searches:
            self._searches -= 1
            schedulers = _schedulers_of(optimizers)
            self._found = [weakref.ref(scheduler) for scheduler in schedulers]
        places = {optimizer: place for place, optimizer in enumerate(optimizers)}
        described = [
            {
                "kind": type(scheduler).__name__,
                "optimizer": places.get(optimizer),
                "position": int(scheduler.last_epoch),
                "length": _length(scheduler),
                "absolute": isinstance(scheduler, _ABSOLUTE),
                "overridden": _is_overridden(scheduler, optimizer),
            }
            for scheduler in schedulers
            if (optimizer := unwrap_optimizer(scheduler.optimizer)) in places
            or optimizer not in self.stepping
        ]
        peak = max(_peak(*pair) for pair in groups)
        return {"updates": self.updates, "peak": peak, "schedulers": described}


def _schedulers_of(optimizers: Collection[Any]) -> list[Any]:
    """Those of any optimizer of the same weights, without those that another one drives."""
    alive = (s for s in instances_of(lr_scheduler.LRScheduler) if "last_epoch" in vars(s))
    weights = set(parameters_of(optimizers))
    own = [s for s in alive if not weights.isdisjoint(parameters_of([s.optimizer]))]
    driven = {id(held) for scheduler in own for held in _held_by(scheduler)}
    return [scheduler for scheduler in own if id(scheduler) not in driven]


def _is_overridden(scheduler: Any, optimizer: Any) -> bool:
    pairs = zip(getattr(scheduler, "_last_lr", ()), optimizer.param_groups, strict=False)
    return any(abs(float(own) - float(group["lr"])) > 0.01 * float(own) for own, group in pairs)


def _held_by(scheduler: Any) -> Iterator[Any]:
    for value in vars(scheduler).values():
        yield from value if isinstance(value, (list, tuple)) else [value]


def _length(scheduler: Any) -> int | None:
    """The number of its steps after which it is over, for those that are meant to end."""
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        last = _length(scheduler._schedulers[-1])
        return last and last + sum(scheduler._milestones[-1:])
    # Transformers and diffusers build theirs from a partial function.
    functions = getattr(scheduler, "lr_lambdas", ())
    given = [getattr(f, "keywords", {}).get("num_training_steps") for f in functions]
    given += [getattr(scheduler, name, None) for name in ("T_max", "total_steps")]
    return next((int(length) for length in given if isinstance(length, (int, float))), None)
