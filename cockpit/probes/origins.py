"""Follow each NaN and Inf through a forward and a backward pass, from the place that made it.

The first such value is often harmless: attention masks hold -inf, and `where` drops a NaN. So each
tensor carries the trail of its own, and only that of the loss or of a gradient is reported.
"""

import linecache
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from cockpit.checks.contents import has_values, named_tensors, non_finite_kind
from cockpit.probes.summaries import Summary, summarise

_SHOWN_OPERANDS = 3


@dataclass(frozen=True)
class Origin:
    """A place where a NaN or an Inf arose.

    Attributes:
        kind: "NaN" or "Inf".
        stage: "forward" or "backward". Or "input", "parameter", "buffer" or "outside", for a tensor
            that held it already; the last is one that the model or the loss has from elsewhere.
        module: The module's name: "" for the model's own code, and None outside of the model.
        operation: The function, the autograd node, or the name of the tensor that held it.
        line: The user's line of code. For the backward pass, the one that made the node.
        operands: What the operation was given, or the tensor that held it.
        deliberate: It was written out, as the -inf of a mask is.
    """

    kind: str
    stage: str
    module: str | None
    operation: str
    line: str | None = None
    operands: tuple[Summary, ...] = ()
    deliberate: bool = False


Trail = tuple[Origin, ...]


def _users_line() -> str | None:
    """The innermost line outside of PyTorch, if there is one below the probe."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = frame.f_globals.get("__name__", "")
        if package == "cockpit.probes.rehearsal":
            return None
        if package.partition(".")[0] not in ("torch", "cockpit"):
            file, number = frame.f_code.co_filename, frame.f_lineno
            return f"{file}:{number}: {linecache.getline(file, number).strip()}".removesuffix(": ")
        frame = frame.f_back
    return None


def _owner(tensor: Tensor) -> Tensor:
    """A write through a view is a write to its base."""
    return tensor if tensor._base is None else tensor._base


def _overwrites(name: str, kwargs: dict[str, Any]) -> bool:
    in_place = name.startswith(("__i", "__setitem")) if name.endswith("__") else name.endswith("_")
    return in_place or bool(kwargs.get("inplace"))


def _likeliest(trails: list[Trail]) -> Trail:
    """Fresh memory may hold anything, and is to blame only where nothing else is."""

    def doubt(trail: Trail) -> tuple[bool, ...]:
        return "empty" in trail[0].operation, trail[-1].kind != "NaN", trail[-1].deliberate

    return min(trails, key=doubt, default=())


def _held(kind: str, stage: str, module: str | None, name: str, tensor: Tensor) -> Origin:
    held, line = summarise(tensor), _users_line() if stage == "outside" else None
    is_mask = kind == "Inf" and held.min == held.max == 0
    return Origin(kind, stage, module, name, line, (held,), is_mask)


class Tracer(TorchFunctionMode):
    """Active in the forward pass. Its hooks on the graph then follow the backward pass."""

    def __init__(self) -> None:
        super().__init__()
        self._running: list[str] = []
        self._trails = WeakIdKeyDictionary()
        self._watched: dict[Node, Any] = {}
        self._arriving: dict[Node, Trail] = {}
        self.last_used: Trail = ()

    def given(self, stage: str, module: str | None, name: str, tensor: Tensor) -> None:
        if kind := non_finite_kind(tensor):
            self._trails[_owner(tensor)] = (_held(kind, stage, module, name, tensor),)

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._claim((args, kwargs))
        self._running.append(name)

    def returned(self, output: Any) -> None:
        self._claim(output)

    def leave(self) -> None:
        self._running.pop()

    def release(self) -> None:
        for handle in self._watched.values():
            handle.remove()

    @property
    def _module(self) -> str | None:
        return self._running[-1] if self._running else None

    def trail_of(self, tensor: Tensor) -> Trail:
        """Empty for a finite tensor."""
        if (kind := non_finite_kind(tensor)) is None:
            return ()
        if _owner(tensor) not in self._trails:
            return (_held(kind, "outside", self._module, "", tensor),)
        return self._trails[_owner(tensor)]

    def trail_of_gradient(self, parameter: Tensor, name: str, gradient: Tensor | None) -> Trail:
        if gradient is None or (kind := non_finite_kind(gradient)) is None:
            return ()
        summed = Origin(kind, "backward", name.rpartition(".")[0], "AccumulateGrad")
        return self._arriving.get(get_gradient_edge(parameter).node, (summed,))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", str(func))
        if name == "__get__":
            name = getattr(func.__self__, "__name__", name)  # type: ignore[attr-defined]
            if not isinstance(result := func(*args, **kwargs), Tensor):
                return result
        operands = [tensor for _, tensor in named_tensors((args, {**kwargs, "out": None}))]
        self._claim(operands)
        inherited = _likeliest(list(filter(None, map(self.trail_of, operands))))
        if inherited and not inherited[-1].deliberate:
            self.last_used = inherited
        if operands and has_values(operands[0]) and _overwrites(name, kwargs):
            operands[0] = operands[0].detach().clone()
        result = func(*args, **kwargs)

        written = args[0] if name == "__setitem__" else result
        self._claim(written, _users_line)
        for _, tensor in named_tensors(written):
            if (kind := non_finite_kind(tensor)) is None:
                continue
            trail = inherited
            if not trail or (kind == "NaN" and trail[-1].kind == "Inf"):
                shown = tuple(map(summarise, operands[:_SHOWN_OPERANDS]))
                spelled = any(
                    isinstance(a, float) and math.isinf(a) for a in (*args, *kwargs.values())
                )
                place = (self._module, name.strip("_"), _users_line())
                trail = (*trail, Origin(kind, "forward", *place, shown, spelled and kind == "Inf"))
            self._trails[_owner(tensor)] = trail
        return result

    def _claim(self, tree: Any, line: Callable[[], str | None] = lambda: None) -> None:
        """The nodes below these tensors that are not known yet belong to the running module."""
        pending = [tensor.grad_fn for _, tensor in named_tensors(tree)]
        while pending:
            node = pending.pop()
            if node is not None and node not in self._watched and node.next_functions:
                hook = partial(self._after_node, node, self._module, line())
                self._watched[node] = node.register_hook(hook)
                pending += [following for following, _ in node.next_functions]

    def _after_node(
        self, node: Node, module: str | None, line: str | None, made: Any, received: Any
    ) -> None:
        received = [gradient for gradient in received if gradient is not None]
        for gradient, (following, _) in zip(made, node.next_functions, strict=False):
            if following is None or gradient is None or not (kind := non_finite_kind(gradient)):
                continue
            trail = self._arriving.get(node) if any(map(non_finite_kind, received)) else None
            if trail is None:
                shown = tuple(summarise(g, "incoming gradient") for g in received[:_SHOWN_OPERANDS])
                trail = (Origin(kind, "backward", module, node.name(), line, shown),)
            self._arriving.setdefault(following, trail)
