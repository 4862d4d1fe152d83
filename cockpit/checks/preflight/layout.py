"""Which parts of a batch are inputs and targets, and how the model and the loss take them."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from cockpit.capture.trees import named_tensors, tensors_in
from cockpit.checks.experiments import main_tensor

Key = int | str

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_INPUT_KEYS = ("x", "input", "inputs", "image", "images", "features", "pixel_values", "input_ids")


@dataclass(frozen=True)
class BatchLayout:
    """One way to read a batch.

    Attributes:
        inputs: The parts that the model predicts from.
        targets: The parts that it is scored against. None of them: its input is its target.
        passing: Whether the model takes the parts in order, by name, or the batch in one piece.
            "spread" unpacks the only input.
        scoring: What the loss takes after the output. With "own", the model returns the loss.
        unwraps: Whether the loss takes only the main tensor of the output.
        tells: Whether the model gets the targets too.
        target_as: The argument in which it gets them, if one has the name of a target.
    """

    inputs: tuple[Key, ...]
    targets: tuple[Key, ...] = ()
    passing: Literal["in order", "by name", "whole", "spread"] = "in order"
    scoring: Literal["targets", "batch", "nothing", "own"] = "targets"
    unwraps: bool = False
    tells: bool = False
    target_as: str | None = None

    def input_tensors(self, batch: Any) -> dict[str, Tensor]:
        parts = _parts(batch)
        return _named({key: parts[key] for key in self.inputs}, "input")

    def target_tensors(self, batch: Any) -> dict[str, Tensor]:
        return _named({key: _parts(batch)[key] for key in self.targets[:1]}, "target")

    def predict(self, model: nn.Module, batch: Any) -> Any:
        parts = _parts(batch)
        told = self.targets if self.tells and not self.target_as else ()
        keys = [key for key in parts if key in self.inputs or key in told]
        named = {self.target_as: parts[self.targets[0]]} if self.tells and self.target_as else {}
        if self.passing == "whole":
            return model(batch)
        if self.passing == "by name":
            return model(**{str(key): parts[key] for key in keys}, **named)
        if self.passing == "spread":
            first, *others = (parts[key] for key in keys)
            return model(*others, **first) if isinstance(first, Mapping) else model(*first, *others)
        return model(*(parts[key] for key in keys), **named)

    def score(self, lossfunc: Any, output: Any, batch: Any) -> Tensor:
        """The loss, which may have a value for each sample."""
        if self.scoring == "own":
            loss, complaint = output, "lossfunc is None, and the model returns no loss"
        else:
            parts = _parts(batch)
            targets = [parts[key] for key in self.targets or self.inputs[:1]]
            others = {"targets": targets, "batch": [batch], "nothing": []}[self.scoring]
            loss = lossfunc(main_tensor(output) if self.unwraps else output, *others)
            if isinstance(loss, Tensor):
                return loss
            complaint = f"lossfunc returns {type(loss).__name__}, not a tensor"
        if not (found := losses_in(loss)):
            raise TypeError(complaint)
        return found[0]

    def scorings(self, lossfunc: Callable[..., Any]) -> Iterator["BatchLayout"]:
        """The ways to call the loss, the likeliest first."""
        least, most = _arity(lossfunc)
        targets = self.targets if self.tells else self.targets[: max(least - 1, 1)]
        first = replace(self, targets=targets, scoring="nothing" if most == 1 else "targets")
        yield from (first, replace(first, unwraps=True), replace(first, scoring="batch"))

    def telling(self, model: nn.Module) -> "BatchLayout":
        """The model returns the loss, and gets as many of the targets as it has room for."""
        own = replace(self, scoring="own", tells=bool(self.targets))
        if not self.targets or self.passing in ("whole", "spread"):
            return own
        names = list(_signature(model))
        if self.passing == "by name":
            free, room = [name for name in names if name not in self.inputs], 1.0
        else:
            free, room = names[len(self.inputs) :], _arity(model)[1] - len(self.inputs)
        name = next((key for key in (*self.targets[:1], *_TARGET_KEYS) if key in free), None)
        if name is not None and (len(self.targets) == 1 or room < 2):
            return replace(own, targets=self.targets[:1], target_as=str(name))
        if room < 1:
            return replace(own, tells=False)
        return replace(own, targets=self.targets[: int(min(room, len(self.targets)))])


def layouts(batch: Any, model: nn.Module | None = None) -> list[BatchLayout]:
    """The ways to read this batch, the likeliest first."""
    parts = _parts(batch)
    if isinstance(batch, Mapping) or hasattr(batch, "_fields"):
        named = _layouts_of_names(parts, model)
        if isinstance(batch, Mapping) or named[0].targets:
            return named
    keys = tuple(parts)
    least, most = (1, math.inf) if model is None else _arity(model)
    # In (x, y, index) and in (ids, mask, y), the model's signature says where the targets start.
    counts = [n for n in range(max(len(keys) - 1, 1), 0, -1) if n <= most] or [1]
    counts += [len(keys)] if 1 < len(keys) <= least else []
    found = [BatchLayout(keys[:count], keys[count:]) for count in counts]
    if isinstance(parts[keys[0]], (Mapping, list, tuple)):
        found.append(BatchLayout(keys[:1], keys[1:], "spread"))
    if len(keys) > 1:
        found.append(BatchLayout(keys[:-1], keys[-1:], "whole"))
    return found


def losses_in(output: Any) -> list[Tensor]:
    """What could be the loss among the things that a model returns, the likeliest first."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, Tensor):
        return [loss]
    numbers = {name: tensor for name, tensor in named_tensors(output) if tensor.numel() == 1}
    if totals := [tensor for name, tensor in numbers.items() if name == "total_loss"]:
        return totals
    # Detection models return a dict of terms to add up.
    if numbers and isinstance(output, Mapping) and all("loss" in str(key) for key in output):
        return [torch.stack([tensor.sum() for tensor in numbers.values()]).sum()]
    # An accuracy has no gradient, and the prediction for a batch of one has axes.
    ranks = {n: (t.requires_grad, "loss" in n, not t.ndim) for n, t in numbers.items()}
    return [tensor for name, tensor in numbers.items() if ranks[name] == max(ranks.values())]


def _layouts_of_names(parts: dict[Any, Any], model: nn.Module | None) -> list[BatchLayout]:
    filled = [key for key, value in parts.items() if tensors_in(value)]
    targets = tuple(key for key in _TARGET_KEYS if key in filled)[:1]
    accepted = {} if model is None else _signature(model)
    if not targets and len(filled) == 2 and not ("mask" in str(filled[1]) or filled[1] in accepted):
        targets = (filled[1],)
    inputs = tuple(key for key in filled if key not in targets)
    found = []
    if model is not None:
        if named := tuple(key for key in parts if key in accepted and key not in targets):
            found.append(BatchLayout(named, targets, "by name"))
        if any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
            found.append(BatchLayout(inputs, targets, "by name"))
    usual = tuple(key for key in _INPUT_KEYS if key in inputs)[:1]
    found += [BatchLayout(inputs, targets, "whole"), BatchLayout(inputs, targets)]
    return found + ([BatchLayout(usual, targets)] if usual and usual != inputs else [])


def _parts(batch: Any) -> dict[Any, Any]:
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, (list, tuple)):
        return dict(zip(getattr(batch, "_fields", range(len(batch))), batch, strict=True))
    return {0: batch}


def _named(parts: Mapping[Key, Any], role: str) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for key, value in parts.items():
        name = key if isinstance(key, str) else role if len(parts) == 1 else f"{role} {key}"
        if isinstance(value, Mapping):
            found |= _named(value, name)
            continue
        tensors = [t for t in tensors_in(value) if t.layout == torch.strided and not t.is_nested]
        found |= {name if len(tensors) == 1 else f"{name}.{i}": t for i, t in enumerate(tensors)}
    return found


def _signature(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):
        return {"args": inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)}


def _arity(function: Any) -> tuple[int, float]:
    """The least and the most positional arguments."""
    parameters = _signature(function).values()
    positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    is_open = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return sum(p.default is p.empty for p in positional), math.inf if is_open else len(positional)
