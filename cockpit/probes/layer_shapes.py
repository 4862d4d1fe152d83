"""The shapes that pass through each layer, up to the one that fails."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from cockpit import text
from cockpit.capture.trees import named_tensors
from cockpit.checks.moments import ProbeResult, Shape, shape_of
from cockpit.checks.rerun import rehearsal
from cockpit.errors import reason_of, without_frames
from cockpit.probes.messages import announced

_COLUMN = 36


class Outline(NamedTuple):
    """A tensor without its values. `path` is its keyword, or its place in a dict or a tuple."""

    path: str
    shape: Shape | None
    dtype: torch.dtype

    def __repr__(self) -> str:
        label = re.sub(r"^(\[\d+\])+\.?", "", self.path)
        return (label and f"{label}=") + text.typed_shape(self.dtype, self.shape)


@dataclass
class Call:
    """One call of a module. `outputs` is None if it raised, and `parameters` includes children."""

    name: str
    kind: str
    depth: int
    inputs: list[Outline]
    outputs: list[Outline] | None = None
    parameters: int = 0


@dataclass(repr=False)
class Shapes(ProbeResult):
    """The modules' calls, in the order in which they began.

    Attributes:
        calls: A module that runs twice is there twice. `shapes["encoder.0"]` is its first call.
        error: What the model raised, if it did.
        failed: The innermost call that was running then.
    """

    calls: list[Call] = field(default_factory=list)
    error: Exception | None = None
    failed: Call | None = None

    @property
    def ok(self) -> bool:
        """Whether the model took the batch."""
        return self.error is None

    def __getitem__(self, name: str) -> Call:
        for call in self.calls:
            if call.name == name:
                return call
        raise KeyError(f"no module {name!r} was called")

    def __repr__(self) -> str:
        rows = [("module", "type", "input", "output", "parameters")]
        callers: list[str] = []
        for call in self.calls:
            callers[call.depth :] = [call.name]
            own_name = call.name.removeprefix(f"{callers[call.depth - 1]}.")
            result = "FAILED" if call is self.failed else _listed(call.outputs or [])
            name = "  " * call.depth + (own_name or "(model)")
            count = f"{call.parameters:,}" if call.parameters else ""
            rows.append((name, call.kind, _listed(call.inputs), result, count))
        lines = [text.table(rows, right=[4])]
        if self.error is not None and self.failed is not None:
            name = self.failed.name or "The model"
            given = ", ".join(map(repr, self.failed.inputs)) or "no tensor"
            lines += [f"{name} was given {given}", f"{name} raised {reason_of(self.error)}"]
        return "\n".join(lines)


def _listed(outlines: list[Outline]) -> str:
    texts = list(map(repr, outlines))
    fitting = sum(width <= _COLUMN for width in accumulate(len(one) + 2 for one in texts))
    return text.listed(texts, max(fitting, 1))


def _outlines(tensors: Iterable[tuple[str, Tensor]]) -> list[Outline]:
    return [Outline(path, shape_of(tensor), tensor.dtype) for path, tensor in tensors]


class _Scribe:
    def __init__(self) -> None:
        self.calls: list[tuple[Call, nn.Module]] = []
        self.running: list[Call] = []
        self.failed: Call | None = None
        self._error: BaseException | None = None

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = _outlines([*named_tensors(args), *named_tensors(kwargs)])
        self.running.append(Call(name, type(module).__name__, len(self.running), inputs))
        self.calls.append((self.running[-1], module))

    def returned(self, output: Any) -> None:
        self.running[-1].outputs = _outlines(named_tensors(output))

    def leave(self) -> None:
        call, error = self.running.pop(), sys.exc_info()[1]
        # An error passes through each caller in turn, unless one of them catches it.
        if call.outputs is None and error is not self._error:
            self.failed, self._error = call, error


def shapes(model: nn.Module, /, *args: Any, quiet: bool = False, **kwargs: Any) -> Shapes:
    """Run `model(*args, **kwargs)` on a copy of its state, and list each module's shapes.

    If the model raises, the list ends at the module that failed, and the report holds the error.
    A model and a batch on the meta device cost no memory.

    Args:
        model: In the mode that it is in.
        *args: The model's arguments.
        quiet: Log nothing.
        **kwargs: Its keyword arguments.
    """
    report, scribe = Shapes(), _Scribe()
    with rehearsal(model, args, kwargs) as stage:
        try:
            stage.call(scribe)
        except Exception as error:
            report.error, report.failed = without_frames(error), scribe.failed
        for call, module in scribe.calls:
            call.parameters = sum(p.numel() for p in module.parameters() if not is_lazy(p))
            report.calls.append(call)
    return announced(report, quiet)
