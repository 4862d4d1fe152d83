"""Activations for a twin: any run of elementwise operations on one tensor is a single layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture.graph import Edge, is_custom
from cockpit.engines.backpack.trace import Operation, Result, Tracked

_PRODUCTS = ("mul", "imul", "rmul", "multiply")
_QUOTIENTS = ("div", "idiv", "itruediv", "truediv", "true_divide", "divide")
_PIECEWISE_LINEAR = frozenset(
    (
        *("relu", "relu6", "leaky_relu", "prelu", "rrelu", "threshold"),
        *("hardtanh", "hardsigmoid", "hardshrink", "softshrink", "abs", "neg", "negative"),
        *("clamp", "clamp_min", "clamp_max", "clip", "maximum", "minimum", "where", "masked_fill"),
        *("add", "iadd", "radd", "sub", "isub", "rsub", "subtract"),
    )
)
_ELEMENTWISE = _PIECEWISE_LINEAR.union(
    ("gelu", "silu", "mish", "softplus", "hardswish", "elu", "selu", "celu", "softsign"),
    ("sigmoid", "log_sigmoid", "tanh", "tanhshrink", "special_expit", "special_ndtr"),
    ("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "square", "reciprocal", "erf", "special_erf"),
    ("sin", "cos", "sinh", "cosh", "atan", "asinh", "pow", "ipow", "rpow", "rdiv", "rtruediv"),
    _PRODUCTS,
    _QUOTIENTS,
)


class Elementwise(nn.Module):
    """Applies a function to each element. If it `is_curved`, it may have a second derivative."""

    def __init__(self, function: Callable[[Tensor], Tensor], is_curved: bool) -> None:
        super().__init__()
        self.function, self.is_curved = function, is_curved

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _arguments(operation: Operation) -> list[Any]:
    return [*operation.args, *operation.kwargs.values()]


def _variables(operation: Operation) -> list[Result]:
    return [x for x in _arguments(operation) if isinstance(x, Result)]


def _is_curved(operation: Operation) -> bool:
    variables = _variables(operation)
    if operation.name in _PRODUCTS:
        return len(variables) > 1
    if operation.name in _QUOTIENTS:
        return len(variables) > 1 or not any(x is variables[0] for x in operation.args[:1])
    return operation.name not in _PIECEWISE_LINEAR


class Runs:
    """Finds the runs in a trace, be they one call of `F.gelu` or a formula such as x · σ(1.7 x).

    Attributes:
        starts: For each result of a run, the tensor of which it is an elementwise function.
    """

    def __init__(self, operations: dict[Edge, Operation]) -> None:
        self._operations = operations
        self.starts: dict[Edge, Result] = {}
        for edge, operation in operations.items():
            if operation.name not in _ELEMENTWISE or is_custom(edge.node):
                continue
            if operation.name == "rrelu" and not hasattr(edge.node, "_saved_noise"):
                continue  # in place on a view, where its slopes are out of reach
            starts = {self.starts.get(x.edge, x) for x in _variables(operation)}
            has_weights = any(isinstance(x, Tracked) for x in _arguments(operation))
            if not has_weights and [x.shape for x in starts] == [operation.output.shape]:
                self.starts[edge] = starts.pop()

    def layer(self, end: Edge, constant: Callable[[Tensor, int], Tensor]) -> nn.Module:
        """`constant` fits a tensor to the slice that is running, given the rank of the result."""
        start, needed, steps = self.starts[end], {end}, []
        for edge, operation in reversed(self._operations.items()):
            if edge in needed and edge != start.edge:
                needed |= {x.edge for x in _variables(operation)}
                steps.append((edge, _repeatable(edge, operation)))
        if [operation.name for _, operation in steps] == ["relu"]:
            return nn.ReLU()  # BackPACK's own formula saves a pass
        calls = [(edge, call.function, call.args, call.kwargs) for edge, call in reversed(steps)]

        def run(x: Tensor) -> Tensor:
            values = {start.edge: x}

            def fill(argument: Any) -> Any:
                # Copies, since the call may work in place.
                if isinstance(argument, Tensor):
                    return constant(argument, x.ndim).clone()
                return values[argument.edge].clone() if isinstance(argument, Result) else argument

            for edge, function, args, kwargs in calls:
                values[edge] = function(*map(fill, args), **{k: fill(a) for k, a in kwargs.items()})
            return values[end]

        return Elementwise(run, any(_is_curved(operation) for _, operation in steps))


def _repeatable(edge: Edge, operation: Operation) -> Operation:
    """RReLU would draw other slopes, so it is given the replay's."""
    if operation.name != "rrelu" or not edge.node._saved_training:
        return operation
    args = (*_variables(operation), edge.node._saved_noise.detach())
    return operation._replace(name="mul", function=torch.mul, args=args, kwargs={})
