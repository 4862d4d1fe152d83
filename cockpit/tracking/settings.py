"""What the run is, as far as its steps show: optimizers, batch size, precision and so on."""

import math
import platform
import sys
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from cockpit.capture.backward import Backward
from cockpit.capture.calls import Call
from cockpit.capture.graph import edge_of, walk
from cockpit.capture.parameters import lasting_parameters
from cockpit.capture.trees import lengths_in
from cockpit.capture.wrappers import parameters_of, unwrap
from cockpit.engines.answers import Engines
from cockpit.tracking.setting_values import hyperparameters
from cockpit.tracking.tracker import Listener, Tracker, TrainingStep

# A value counts once it has held for so many steps, so an epoch's short last batch is no change.
_STEADY = 8
_PACKAGES = ("cockpit", "torch", "numpy", "transformers", "lightning", "pytorch_lightning")
_NOT_HYPERPARAMETERS = ("params", "param_names", "initial_lr", "max_lr")
_FIRST_AXIS, _SECOND_AXIS, _LISTED = range(3)

Batch = tuple[tuple[int, ...], int]
"""The shape of a call's first tensor, and the length of a first argument that lists tensors."""


class Settings(Listener):
    """An ordinary step only counts. The optimizers are read ever more rarely."""

    def __init__(
        self, tracker: Tracker, engines: Engines, ranks: int, own: dict[str, Any] | None
    ) -> None:
        self._tracker, self._engines, self._model = tracker, engines, unwrap(tracker.recorder.model)
        self._fixed = {"model": type(self._model).__name__, "ranks": ranks}
        self._fixed |= {} if own is None else {"own": own}
        self._written: dict[str, str] = {}
        self._call: Batch | None = None
        self._autocast: Iterable[torch.dtype | None] = ()
        self._axis: int | None = None
        # Of the present step.
        self._step: TrainingStep | None = None
        self._batches: list[Batch] = []
        self._stated: int | None = None
        self._limits: dict[str, float | str] = {}
        self._start(0)
        if own and not tracker.sink.resumed:  # There may never be a step to measure.
            self._write(0, {"own": own})

    def _start(self, number: int) -> None:
        self._first = self._next_look = number
        self._optimizers = Optimizers()
        self._trainable: object = None
        self._streaks: dict[str, tuple[Any, int, int]] = {}
        self._is_precision_known = False

    def before_call(self, call: Call, trains: bool) -> None:
        # Of a model that is called by its parts, the first one gets the batch.
        if trains and (self._call is None or call.module is self._model):
            args, kwargs = call.arguments
            first = next(iter((*args, *kwargs.values())), None)
            listed = len(lengths_in(first)) if self._axis in (None, _LISTED) else 0
            self._call = next(iter(call.input_shapes), ()), listed
            self._autocast = call.autocast.values()

    def begin_step(self, step: TrainingStep) -> None:
        log, number = self._tracker.sink.log, step.number
        if self._step is None or log.resumed_at[-1:] == [number]:
            self._start(number)
            self._written = {}
            self._write(number, self._fixed | {"versions": _versions()})
        else:
            self._settle(self._step)
        self._step, self._batches, self._stated, self._limits = step, [], None, {}
        if self._trainable is not (trainable := self._tracker.parameters.trainable):
            self._trainable = trainable
            self._write(number, _weights(self._model))

    def before_backward(self, step: TrainingStep, backward: Backward, stack: ExitStack) -> None:
        call, self._call = self._call, None
        if step.role == "replaces":
            self._batches, self._stated = [], step.info.batch_size
        if call is not None and step.role != "repeats":  # A second loss has no call of its own.
            self._batches.append(call)
        if not self._is_precision_known:
            self._is_precision_known = True
            nodes = walk(edge_of(root) for root in backward.roots if root.requires_grad)
            # Compiled code shows no dtypes, and autocast inside `forward` shows only there.
            seen = {entry.dtype for node in nodes for entry in node._input_metadata}
            dtypes = [d for d in (*seen, *self._autocast) if d and d.is_floating_point]
            found: dict[str, Any] = {"loss_scaling": backward.scale is not None}
            if dtypes:
                found["precision"] = _name(max(dtypes, key=lambda dtype: torch.finfo(dtype).eps))
            self._write(step.number, found)

    def clips(self, step: TrainingStep, max_norm: float) -> None:
        self._note_limit("clipping", max_norm)

    def clamps(self, step: TrainingStep, limit: float) -> None:
        self._note_limit("value_clipping", limit)

    def _note_limit(self, key: str, limit: Any) -> None:
        if isinstance(limit, torch.Tensor) and not limit.is_cpu:
            self._limits[key] = "<Tensor>"
        elif limit < math.inf:  # An infinite limit only asks for the norm.
            self._limits[key] = float(limit)

    def after_update(self, step: TrainingStep, optimizer: Any) -> None:
        is_new = self._optimizers.add([*self._tracker.optimizers, optimizer], step.number)
        if is_new or step.number >= self._next_look:
            self._look(step.number)
        if step.number == self._first:  # The run may not outlive it.
            self._write(step.number, self._observed(step))

    def finish(self) -> None:
        """Training is over."""
        try:
            if self._step is not None and self._step is self._tracker.step:
                self._settle(self._step)
        except Exception as error:
            self._tracker.sink.failed("a part of its settings", error)

    def _settle(self, step: TrainingStep) -> None:
        """All of the step is known now, the clipping after its last block too."""
        number = step.number
        if number >= self._next_look:  # An optimizer that is compiled shows no step.
            self._optimizers.add(self._tracker.optimizers, number)
            self._look(number)
        if not step.passes:
            return
        seen = self._observed(step)
        if self._batches and (shape := self._batches[0][0]) and self._axis != _LISTED:
            axis = self._axis or _FIRST_AXIS
            seen["input_shape"] = [*shape[:axis], *shape[axis + 1 :]]
        for key, value in seen.items():
            held, since, count = self._streaks.get(key, (value, number, 0))
            if held != value:
                since, count = number, 0
            self._streaks[key] = value, since, count + 1
            # Where the length of a sequence varies, no shape is the run's.
            if count + 1 == _STEADY or (key not in self._written and key != "input_shape"):
                self._write(since, {key: value})

    def _observed(self, step: TrainingStep) -> dict[str, Any]:
        seen: dict[str, Any] = {"clipping": None, "value_clipping": None} | self._limits
        if not self._batches:
            return seen | ({"batch_size": self._stated} if self._stated else {})
        sizes = [(*(*shape, 0, 0)[:2], listed) for shape, listed in self._batches]
        if self._axis is None and (counted := self._engines.counted) and counted[0] == step.number:
            totals = [sum(column) for column in zip(*sizes, strict=True)]
            self._axis = totals.index(counted[1]) if counted[1] in totals else _FIRST_AXIS
            if self._axis and not self._stated:  # The size so far was of another axis.
                self._write(self._first, {"batch_size": sizes[0][self._axis]})
        size = self._stated or sizes[0][self._axis or _FIRST_AXIS]
        return seen | {"accumulation": len(sizes)} | ({"batch_size": size} if size else {})

    def _look(self, number: int) -> None:
        self._next_look = number + 1 + (number - self._first) // 4
        if described := self._optimizers.describe():
            self._write(number, {"optimizers": described})

    def _write(self, number: int, found: dict[str, Any]) -> None:
        if new := {k: v for k, v in found.items() if self._written.get(k) != repr(v)}:
            self._written |= {key: repr(value) for key, value in new.items()}
            self._tracker.sink.add({"step": number, "settings": new})


class Optimizers:
    """Those that train the model. They are held weakly, and their descriptions outlive them."""

    def __init__(self) -> None:
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._entries: list[_Entry] = []

    def add(self, optimizers: Iterable[Any], number: int) -> bool:
        """A later one takes the place of those whose weights it has. Returns whether any is new."""
        new = [optimizer for optimizer in optimizers if optimizer not in self._seen]
        for optimizer in dict.fromkeys(new):
            self._seen.add(optimizer)
            entry = _Entry(optimizer, number)
            self._entries = [e for e in self._entries if not entry.replaces(e)] + [entry]
        return bool(new)

    def describe(self) -> list[dict[str, Any]]:
        return [entry.describe() for entry in self._entries]


class _Entry:
    def __init__(self, optimizer: Any, since: int) -> None:
        self._optimizer, self._kind = weakref.ref(optimizer), type(optimizer).__name__
        self._since, self._weights = since, set(map(id, parameters_of([optimizer])))
        self._groups: list[dict[str, Any]] = []

    def replaces(self, other: "_Entry") -> bool:
        """A wrapper and what it wraps come in the same step."""
        return other._since < self._since and other._weights <= self._weights

    def describe(self) -> dict[str, Any]:
        if (optimizer := self._optimizer()) is not None:
            self._groups = [self._group(i, group) for i, group in enumerate(optimizer.param_groups)]
        return {"kind": self._kind, "groups": self._groups}

    def _group(self, place: int, group: dict[str, Any]) -> dict[str, Any]:
        """The rate is the one that a schedule starts from. Its course is in the vitals."""
        values = {key: value for key, value in group.items() if key not in _NOT_HYPERPARAMETERS}
        if "lr" in group:
            first = self._groups[place].get("lr") if place < len(self._groups) else None
            rates = (first, group.get("max_lr"), group.get("initial_lr"), group["lr"])
            values["lr"] = next((rate for rate in rates if rate is not None), None)
        return hyperparameters(values) | {"parameters": _count(group["params"])}


def _weights(model: torch.nn.Module) -> dict[str, Any]:
    weights = lasting_parameters(model).values()
    return {
        "trainable": _count(weight for weight in weights if weight.requires_grad),
        "frozen": _count(weight for weight in weights if not weight.requires_grad),
        "weights_dtype": " and ".join(sorted({_name(weight.dtype) for weight in weights})),
        "device": " and ".join(sorted({weight.device.type for weight in weights})),
    }


def _count(weights: Iterable[Any]) -> int:
    return sum(weight.numel() for weight in weights if not is_lazy(weight))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _versions() -> dict[str, str]:
    """Of the packages that the program has loaded."""
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in _PACKAGES}
    found = {"python": platform.python_version(), **found, "cuda": torch.version.cuda}
    return {name: str(version) for name, version in found.items() if version}
