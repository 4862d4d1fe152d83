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

from cockpit.capture.trees import named_arguments, named_tensors
from cockpit.checks.moments import ProbeResult, Summary, has_values, non_finite_kind, summarise
from cockpit.checks.rerun import Loss, Rerun, loss_of, sum_of
from cockpit.errors import reason_of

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
        if package == Rerun.__module__:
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
        # A NaN that the operation was given is in what it saved, whatever becomes of its result.
        given = inherited if inherited and inherited[0].stage == "input" else ()
        self._claim(written, _users_line, given)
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

    def _claim(
        self, tree: Any, line: Callable[[], str | None] = lambda: None, given: Trail = ()
    ) -> None:
        """The nodes below these tensors that are not known yet belong to the running module."""
        pending = [tensor.grad_fn for _, tensor in named_tensors(tree)]
        while pending:
            node = pending.pop()
            if node is not None and node not in self._watched and node.next_functions:
                hook = partial(self._after_node, node, self._module, line(), given)
                self._watched[node] = node.register_hook(hook)
                pending += [following for following, _ in node.next_functions]

    def _after_node(
        self,
        node: Node,
        module: str | None,
        line: str | None,
        given: Trail,
        made: Any,
        received: Any,
    ) -> None:
        received = [gradient for gradient in received if gradient is not None]
        for gradient, (following, _) in zip(made, node.next_functions, strict=False):
            if following is None or gradient is None or not (kind := non_finite_kind(gradient)):
                continue
            trail = self._arriving.get(node) if any(map(non_finite_kind, received)) else None
            if trail is None:
                shown = tuple(summarise(g, "incoming gradient") for g in received[:_SHOWN_OPERANDS])
                trail = (*given, Origin(kind, "backward", module, node.name(), line, shown))
            self._arriving.setdefault(following, trail)


@dataclass(frozen=True, repr=False)
class NanReport(ProbeResult):
    """The way of a NaN or an Inf.

    Attributes:
        subject: What is not finite, such as "the loss". If all is finite, what was looked at.
        trail: Where it arose and, for an Inf, where that then turned into NaN.
    """

    subject: str
    trail: Trail = ()

    @property
    def ok(self) -> bool:
        """Whether all was finite."""
        return not self.trail

    @property
    def origin(self) -> Origin | None:
        """The place to look at: the first of the trail that is not a mask's own -inf."""
        return min(self.trail, key=lambda origin: origin.deliberate, default=None)

    def __repr__(self) -> str:
        if self.ok:
            return f"No NaN or Inf in {self.subject}."
        lines = [f"Not finite: {self.subject}."]
        for origin in self.trail:
            details = filter(None, [origin.line, *map(repr, origin.operands)])
            lines += [_sentence(origin), *(f"    {detail}" for detail in details)]
        return "\n".join(lines)


def _sentence(origin: Origin) -> str:
    places = {None: "the loss", "": "the model's own code"}
    place = places.get(origin.module, f"module {origin.module}")
    if origin.stage in ("forward", "backward"):
        return f"{origin.kind} arises in {place}, in the {origin.stage} pass of {origin.operation}:"
    if origin.stage == "outside":
        return f"{origin.kind} is already in a tensor that {place} takes from elsewhere:"
    return f"{origin.kind} is already in the {origin.stage} `{origin.operation}`:"


def trace(again: Rerun, loss: Loss | None, backward: bool = True) -> NanReport:
    """Run the pass, and follow what is not finite in its loss or else in its gradients."""
    tracer = Tracer()
    try:
        return _traced(again, tracer, loss, backward)
    finally:
        tracer.release()


def _traced(stage: Rerun, tracer: Tracer, loss: Loss | None, backward: bool) -> NanReport:
    for name, tensor in named_arguments(stage.args, stage.kwargs):
        tracer.given("input", None, name, tensor)
    for module, prefix in stage.names.items():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            tracer.given("parameter", prefix, name, parameter)
        for name, buffer in module.named_buffers(prefix, recurse=False):
            tracer.given("buffer", prefix, name, buffer)
    try:
        with tracer:
            output = stage.call(tracer)
            value = loss_of(output, loss)
    except (RuntimeError, ValueError, AssertionError) as error:
        # Binary cross-entropy and torch.distributions refuse a NaN, and so may the user's code.
        if not tracer.last_used:
            raise
        return NanReport(
            f"a tensor in use when the code raised {reason_of(error)}".rstrip(": ."),
            tracer.last_used,
        )
    results = [("loss", value)] if value is not None else list(named_tensors(output, "output"))
    if not any(has_values(tensor) for _, tensor in results):
        return NanReport("the output, which holds no values")
    for name, tensor in results:
        if trail := tracer.trail_of(tensor):
            return NanReport(f"the {name}", trail)

    if not backward:
        return NanReport("the output")
    gradients = stage.gradients(sum_of(output) if value is None else value)
    parameters = stage.parameters()
    for name, gradient in reversed(gradients.items()):
        if trail := tracer.trail_of_gradient(parameters[name], name, gradient):
            return NanReport(f"the gradient of {name}", trail)
    if all(gradient is None for gradient in gradients.values()):
        return NanReport(
            f"the {'output' if value is None else 'loss'}; no parameter has a gradient"
        )
    return NanReport(
        "the output or the gradients of its sum" if value is None else "the loss or its gradients"
    )
