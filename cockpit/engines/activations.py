"""What the layers of the model put out, from a replay."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cockpit.capture.replay import Replay, replay
from cockpit.capture.step import CaptureNeeds
from cockpit.capture.trees import tensors_in
from cockpit.capture.wrappers import unwrap
from cockpit.engines.answers import Answers, Need
from cockpit.engines.notes import Answer, Note
from cockpit.errors import Skip
from cockpit.internals import Convolution, NormBase
from cockpit.vectors import wide

# The input above which a unit passes a gradient.
FIRES_ABOVE = {"relu": 0.0, "relu6": 0.0, "gelu": -4.0, "silu": -8.0}
# The middle of the range, and how far from it the slope falls to 2% of its peak.
SATURATES_AT = {"tanh": (0.0, 0.99), "sigmoid": (0.5, 0.495)}
_FUNCTIONS = (*FIRES_ABOVE, *SATURATES_AT, "leaky_relu", "elu", "selu", "mish", "hardswish")
_CHANNELS_FIRST = (Convolution, NormBase, nn.GroupNorm)


def fired(function: str, inputs: Tensor, unit_axis: int) -> Tensor:
    """Whether each unit passes a gradient for any input. A NaN does not pass for silence."""
    others = [axis for axis in range(inputs.ndim) if axis != unit_axis % inputs.ndim]
    return ~(inputs.amax(others) <= FIRES_ABOVE[function])


def saturated(function: str, outputs: Tensor) -> Tensor:
    """How many of the outputs are."""
    middle, reach = SATURATES_AT[function]
    return ((wide(outputs) - middle).abs() > reach).sum()


class _Activation(NamedTuple):
    result: Tensor
    values: Tensor  # a copy, since the result may be changed in place
    function: str
    fired: np.ndarray | None


@dataclass
class _Tally:
    """Sums over the micro-batches and ranks for one layer."""

    count: int = 0
    mean: float = 0.0
    squared_deviations: float = 0.0
    fired: np.ndarray | None = None
    flat: int | None = None

    def add(self, output: Tensor, activation: _Activation | None) -> None:
        values = wide(output.detach())
        variance, mean = map(float, torch.var_mean(values, correction=0))
        new = _Tally(values.numel(), mean, variance * values.numel())
        if activation is not None:
            new.fired = activation.fired
            if activation.function in SATURATES_AT:
                new.flat = int(saturated(activation.function, values))
        self.merge(new)

    def merge(self, other: "_Tally") -> None:
        share, shift = other.count / (self.count + other.count), other.mean - self.mean
        self.squared_deviations += other.squared_deviations + shift**2 * self.count * share
        self.mean += shift * share
        self.count += other.count
        if other.fired is not None:
            same_units = self.fired is not None and self.fired.shape == other.fired.shape
            self.fired = other.fired | self.fired if same_units else other.fired
        if other.flat is not None:
            self.flat = (self.flat or 0) + other.flat

    def summary(self) -> dict[str, float]:
        found = {"mean": self.mean, "std": (self.squared_deviations / self.count) ** 0.5}
        if self.fired is not None:
            found["dead"] = 1 - int(self.fired.sum()) / len(self.fired)
        if self.flat is not None:
            found["saturated"] = self.flat / self.count
        return found


class _Listener(TorchFunctionMode):
    """Sees modules through a hook, and activation functions, which may be no modules, itself."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.tallies: dict[str, _Tally] = defaultdict(_Tally)
        self._names = {part: name or type(part).__name__ for name, part in model.named_modules()}
        self._uses: dict[str, int] = defaultdict(int)
        self._last_layer, self._unit_axis = "input", -1
        self._activated: _Activation | None = None

    @contextmanager
    def listening(self, again: Replay) -> Iterator[None]:
        self._uses.clear()
        self._last_layer = "input"
        again.forward_hooks.append(self._after_module)
        with self:
            yield
        self._flush()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if name == "hardtanh" and kwargs.get("min_val", args[1] if args[1:] else -1) == 0:
            name = "relu6"
        if name not in _FUNCTIONS:
            return func(*args, **kwargs)
        self._flush()
        inputs, units = args[0] if args else kwargs["input"], None
        if name in FIRES_ABOVE and inputs.ndim > 1 and inputs.numel():
            units = fired(name, inputs.detach(), self._unit_axis).cpu().numpy()
        result = func(*args, **kwargs)
        self._activated = _Activation(result, result.detach().clone(), name, units)
        return result

    def _after_module(self, module: nn.Module, _args: Any, result: Any) -> None:
        is_layer = isinstance(module, nn.MultiheadAttention) or not [*module.children()]
        outputs = [t for t in tensors_in(result) if t.is_floating_point() and t.numel() > 1]
        if module not in self._names or not is_layer or not outputs:
            return
        name, activation = self._names[module], None
        if self._activated is not None and self._activated.result is outputs[0]:
            activation, self._activated = self._activated, None
        self._flush()
        if next(module.parameters(), None) is not None:
            self._unit_axis = 1 if isinstance(module, _CHANNELS_FIRST) else -1
        self._last_layer = name
        self._tally(name, outputs[0], activation)

    def _flush(self) -> None:
        """An activation that no module has claimed is named after the layer before it."""
        activated, self._activated = self._activated, None
        if activated is not None and activated.values.numel() > 1:
            self._tally(f"{self._last_layer}:{activated.function}", activated.values, activated)

    def _tally(self, name: str, output: Tensor, activation: _Activation | None) -> None:
        self._uses[name] += 1
        # One ReLU module often serves several places. Beyond a few, it is a loop over time.
        use = min(self._uses[name], 4)
        self.tallies[name if use == 1 else f"{name}#{use}"].add(output, activation)


class LayerOutputs(Need):
    """Per layer: mean, spread, and the shares of dead units and of saturated outputs."""

    wants = CaptureNeeds(replay=True)

    def answer(self, answers: Answers) -> Answer:
        step, resampled = answers.step, False
        listener = _Listener(unwrap(step.model))
        for batch in (batch for batch in step.batches if batch.sketches):
            resampled |= replay(step, batch, during_forward=listener.listening).resampled
        tallies: dict[str, _Tally] = defaultdict(_Tally)
        for of_rank in answers.ranks.gather("layer outputs", lambda: listener.tallies):
            for name, tally in of_rank.items():
                tallies[name].merge(tally)
        if not tallies:
            raise Skip("no module of the model was called")
        summaries = {name: tally.summary() for name, tally in tallies.items()}
        return Answer(summaries, Note.of(resampled=resampled))
