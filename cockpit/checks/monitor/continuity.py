"""What happens to the weights and to the optimizer's state between two updates."""

import math
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cockpit.capture.fsdp import is_spread
from cockpit.capture.parameters import lasting_parameters, local_part
from cockpit.capture.wrappers import parameters_of
from cockpit.transfers import Reading
from cockpit.vectors import local

_WATCHED, _MOST_RECORDS, _MOST_WAITS = 32, 16, 32
# Clamping and decay by hand move the weights no further than an update does.
_JUMP = 3.0
_SAME, _ALONG, _ROUGHLY_ALONG = 0.01, 0.9999, 0.7


class _Rounds:
    """Notices weights that are set to an average of where training has led from one start.

    Lookahead and Reptile do that after one stretch of updates, federated learning after several.
    """

    def __init__(self, start: list[float]) -> None:
        self._start, self._moves, self._count = np.array(start), np.zeros(len(start)), 0
        self.size, self.has_averaged = len(start), False

    def add(self, left: list[float], now: list[float]) -> None:
        moves, count = self._moves + (left - self._start), self._count + 1
        taken, jump = now - self._start, math.dist(left, now)
        length, trained = math.hypot(*taken), math.hypot(*moves)
        if length < _SAME * jump:
            self._moves, self._count = moves, count
            return
        # Clients may weigh differently. A running average points nearly the same way as its model.
        least = _ALONG if count == 1 else _ROUGHLY_ALONG
        is_partial = count > 1 or 0.05 * trained < min(jump, length)
        self.has_averaged |= bool(is_partial and taken @ moves > least * length * trained)
        self._start, self._moves, self._count = np.array(now), np.zeros(len(now)), 0


class _Witness:
    """A few elements of one tensor. On an accelerator they are read only if it was written to."""

    def __init__(self, name: str, parameter: nn.Parameter) -> None:
        self.name, self.parameter = name, parameter
        self.history: dict[int, list[float]] = {}
        self.rounds: _Rounds | None = None
        self._view, self._address = local_part(parameter), 0
        self._left: Any = None  # by the last update
        self._found: Any = None  # before it
        self._version, self._waits = 0, _MOST_WAITS

    def _values(self) -> Any:
        if (address := local(self.parameter).data_ptr()) != self._address:
            weights, self._address = local_part(self.parameter), address
            # In the order of its memory, so that this is a view in any format.
            flat = weights.as_strided((weights.numel(),), (1,))
            self._view = flat[:: len(flat) // _WATCHED | 1][:_WATCHED]
        return self._view.tolist() if self._view.is_cpu else self._view.clone()

    def after_update(self) -> None:
        self._left, self._version = self._values(), self.parameter._version

    def look(self, is_inspected: bool) -> Any:
        """Before an update: the values before and after the last one, and now. None if unread."""
        seen = self._found, self._left, self._values()
        self._found = now = seen[-1]
        if type(now) is not list:
            was_written = self._waits > 0 and self.parameter._version != self._version
            if not (was_written or is_inspected):
                return None
            self._waits -= was_written
        return Reading(seen) if type(seen[1]) is Tensor or type(now) is Tensor else seen

    def before_update(self, step: int, is_inspected: bool, seen: Any) -> dict[str, Any] | None:
        if seen is None:
            return None
        earlier, left, now = seen if type(seen) is tuple else seen.numbers
        found = None
        if self.rounds is None or left is None or not len(left) == len(now) == self.rounds.size:
            self.rounds = _Rounds(now)
        elif left != now and math.isfinite(sum(left) + sum(now)):
            self.rounds.add(left, now)
            found = self._jump(earlier, left, now)
        if is_inspected:
            self.history[step] = now
        return found

    def _jump(self, earlier: Any, left: list[float], now: list[float]) -> dict[str, Any] | None:
        if not (earlier and len(earlier) == len(left) == len(now)):
            return None
        size, update = math.dist(left, now), math.dist(earlier, left)
        changed = {abs(new) for old, new in zip(left, now, strict=True) if old != new}
        gaps = {
            s: math.dist(then, now) for s, then in self.history.items() if len(then) == len(now)
        }
        back_to = next((step for step, gap in gaps.items() if gap < _SAME * size), None)
        # Pruning sets weights to zero, and clamping to a bound.
        if back_to is None and (len(changed) == 1 or not size > _JUMP * update):
            return None
        share = size / (math.hypot(*left) or math.nan)
        return {"tensor": self.name, "share": share, "back_to": back_to}


class Continuity:
    """It runs at every update, on the first and the last weight matrix."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._witnesses = model, list[_Witness]()
        self._records = {
            "overwritten": _MOST_RECORDS,
            "optimizer_reset": _MOST_RECORDS,
            "averaged": 1,
        }
        self._optimizers = weakref.WeakValueDictionary[int, Any]()
        # By the first of its weights, the last optimizer that had a state.
        self._earlier: dict[int, tuple[weakref.ref[Any], type, int]] = {}
        self._without_state: Any = None
        self._is_resuming = False

    def refresh(self) -> None:
        """At an inspection, since layers may have been replaced, frozen or unfrozen."""
        named = lasting_parameters(self._model).items()
        matrices = [(n, p) for n, p in named if p.requires_grad and _is_dense(p)]
        known = {witness.parameter: witness for witness in self._witnesses}
        chosen = dict(matrices[:1] + matrices[-1:])
        self._witnesses = [known.get(p) or _Witness(name, p) for name, p in chosen.items()]

    def resume(self) -> None:
        self._witnesses, self._is_resuming = [], True

    def before_update(self, step: int, optimizer: Any, is_inspected: bool) -> dict[str, Any] | None:
        self._without_state = None if optimizer.state else optimizer
        looks = [(witness, witness.look(is_inspected)) for witness in self._witnesses]
        jumps = [witness.before_update(step, is_inspected, seen) for witness, seen in looks]
        if is_new := id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = optimizer
        if any(w.rounds and w.rounds.has_averaged for w in self._witnesses):
            return self._limited("averaged", True)
        jump = next(filter(None, jumps), None)
        return self._limited("overwritten", jump and jump | {"new_optimizer": is_new})

    def after_update(self, optimizer: Any) -> dict[str, Any] | None:
        for witness in self._witnesses:
            witness.after_update()
        is_resuming, self._is_resuming = self._is_resuming, False
        if self._without_state is None:
            return None
        self._without_state = None
        if not any(torch.is_tensor(state) or state for state in optimizer.state.values()):
            return None  # It keeps none.
        weights = list(parameters_of([optimizer]))
        key, kind = id(weights[0]), (type(optimizer), len(weights))
        earlier, self._earlier[key] = self._earlier.get(key), (weakref.ref(optimizer), *kind)
        if not (is_resuming or (earlier and earlier[1:] == kind)):
            return None
        is_new = earlier is None or earlier[0]() is not optimizer
        return self._limited("optimizer_reset", {"kind": kind[0].__name__, "is_new": is_new})

    def _limited(self, key: str, record: Any) -> dict[str, Any] | None:
        if record is None or not self._records[key]:
            return None
        self._records[key] -= 1
        return {key: record}


def _is_dense(parameter: Tensor) -> bool:
    """Whether it is a matrix of real numbers that fill their memory."""
    is_plain = type(parameter) is nn.Parameter or is_spread(parameter)
    if not is_plain or (parameter := local(parameter)).layout != torch.strided:
        return False
    is_packed = parameter.is_contiguous() or (
        parameter.ndim == 4 and parameter.is_contiguous(memory_format=torch.channels_last)
    )
    return (
        parameter.ndim > 1 and parameter.is_floating_point() and parameter.numel() > 0 and is_packed
    )
