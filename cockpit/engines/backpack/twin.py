"""Rebuild a traced network from the very classes that BackPACK knows, or has been taught.

Only operations for which its second-order formulas are right are accepted. Functional code,
in-place operations, subclasses and control flow make no difference to the trace.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from backpack.custom_module.branching import SumModule
from backpack.custom_module.pad import Pad
from torch import Tensor, nn

from cockpit.capture.graph import Edge
from cockpit.engines.backpack.elementwise import Elementwise, Runs
from cockpit.engines.backpack.norms import Norm
from cockpit.engines.backpack.trace import Operation, Result, Tracked
from cockpit.internals import BatchNorm
from cockpit.threads import EXCLUSIVE

_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as")
_COPIES = ("clone", "contiguous", "to", "float", "double")


class Unsupported(Exception):
    """BackPACK has no formula for this, or a wrong one."""


class UnsupportedBatch(Unsupported):
    """Another batch through the same graph may do."""


class Layer(NamedTuple):
    module: nn.Module
    inputs: list[Result | Tensor]
    size: int  # output elements per sample

    @property
    def is_curved(self) -> bool:
        if isinstance(self.module, Norm):
            return isinstance(self.inputs[0], Result)  # it is linear in its weight and bias
        return isinstance(self.module, Elementwise) and self.module.is_curved


class Twin:
    """The layers below one traced tensor, extended, and runnable on a slice of the batch."""

    def __init__(
        self, operations: dict[Edge, Operation], top: Result, weights: Sequence[Tensor], size: int
    ) -> None:
        self.weights: dict[int, nn.Parameter] = {}
        self._all_weights, self._size, self._top = weights, size, top
        self._dtype = torch.promote_types(weights[0].dtype, torch.float32)
        self._running = SimpleNamespace(rows=slice(None))
        needed, built, runs = {top.edge}, [], Runs(operations)
        for edge, operation in reversed(operations.items()):
            if edge in needed:
                layer = self._run(edge, runs) if edge in runs.starts else self._layer(operation)
                built.append((edge, layer))
                needed |= {x.edge for x in layer.inputs if isinstance(x, Result)}
        self.layers: dict[Edge, Layer] = dict(reversed(built))

    @property
    def smooth_layers(self) -> list[Layer]:
        """Those with a second derivative. Without any, the Hessian's diagonal is the GGN's."""
        return [layer for layer in self.layers.values() if layer.is_curved]

    @property
    def knows_hessian(self) -> bool:
        """Whether DiagHessian has a formula for every layer."""
        lacking = (SumModule, nn.Embedding, BatchNorm)
        return not any(isinstance(layer.module, lacking) for layer in self.layers.values()) and all(
            isinstance(layer.module, Elementwise) for layer in self.smooth_layers
        )

    def __call__(self, rows: slice) -> Tensor:
        self._running.rows = rows
        values: dict[Edge, Tensor] = {}
        for edge, layer in self.layers.items():
            inputs = [values[x.edge] if isinstance(x, Result) else x[rows] for x in layer.inputs]
            values[edge] = layer.module(*inputs)
        return values[self._top.edge]

    def _run(self, end: Edge, runs: Runs) -> Layer:
        running, size, dtype = self._running, self._size, self._dtype

        def constant(tensor: Tensor, rank: int) -> Tensor:
            has_rows = tensor.ndim == rank and len(tensor) == size
            return _widened(tensor[running.rows] if has_rows else tensor, dtype)

        start = runs.starts[end]
        return self._placed(runs.layer(end, constant), [start], start.shape)

    def _layer(self, operation: Operation) -> Layer:
        if not operation.args:
            raise Unsupported(f"it does not know {operation.name}")
        name, shape = operation.name, tuple(operation.output.shape)
        first, *rest = operation.args
        options = {key: value for key, value in operation.kwargs.items() if key != "inplace"}
        inputs = [first]
        if name in ("add", "iadd", "radd") and not options:
            inputs, module = [first, rest[0]], SumModule()
            if any(getattr(x, "shape", None) != shape for x in inputs):
                raise Unsupported("it knows no addition that broadcasts")
        elif name == "dropout":
            module = self._dropout(operation.output, *rest, **options)
        elif name in (*_RESHAPES, *_COPIES):
            module = reshaping(shape[1:])
        else:
            module = self._module(name, first, shape, rest, options)
        for x in inputs:
            if not isinstance(x, (Result, Tensor)):
                raise Unsupported(f"it knows no parameter as the input of {name}")
        return self._placed(module, inputs, shape)

    def _placed(self, module: nn.Module, inputs: list[Any], shape: tuple[int, ...]) -> Layer:
        if any(tuple(s[:1]) != (self._size,) for s in (shape, *(x.shape for x in inputs))):
            raise Unsupported("it needs the samples on the first axis of every layer")
        inputs = [self._constant(x) if isinstance(x, Tensor) else x for x in inputs]
        return Layer(extended(module), inputs, math.prod(shape[1:]))

    def _module(
        self, name: str, x: Any, shape: tuple[int, ...], args: list[Any], options: dict[str, Any]
    ) -> nn.Module:
        rank = len(shape) - 2
        builders: dict[str, Callable[..., nn.Module]] = {
            "prelu": lambda weight: self._with(nn.PReLU(device="meta"), weight=weight),
            "layer_norm": partial(self._layer_norm, shape),
            "rms_norm": partial(self._rms_norm, shape),
            "group_norm": partial(self._group_norm, shape),
            "linear": self._linear,
            "embedding": self._embedding,
            "batch_norm": partial(self._batch_norm, rank),
            f"conv{rank}d": partial(self._convolution, rank),
            f"conv_transpose{rank}d": partial(self._transposed_convolution, rank),
            f"max_pool{rank}d": lambda *a, **k: getattr(nn, f"MaxPool{rank}d")(*a, **k),
            f"avg_pool{rank}d": partial(_average_pool, rank),
            f"adaptive_avg_pool{rank}d": lambda *_, **__: _even_pool(x.shape[2:], shape[2:]),
            "pad": _pad,
        }
        if name in ("mul", "imul"):
            raise Unsupported("it has no second-order formula for a product of two tensors")
        if name not in builders:
            raise Unsupported(f"it has no second-order formula for {name}")
        return builders[name](*args, **options)

    def _constant(self, tensor: Tensor) -> Tensor:
        return _widened(tensor, self._dtype)

    def _with(self, module: nn.Module, **weights: Any) -> nn.Module:
        for name, weight in weights.items():
            parameter = None
            if isinstance(weight, Result):
                raise Unsupported("it knows no weight that is computed from parameters")
            if isinstance(weight, Tracked):
                if weight.position in self.weights:
                    raise Unsupported("it is wrong for tied weights and layers that run twice")
                value = self._constant(self._all_weights[weight.position])
                parameter = self.weights[weight.position] = nn.Parameter(value)
            elif weight is not None:
                parameter = nn.Parameter(self._constant(weight), False)
            module.register_parameter(name, parameter)
        return module

    def _shape(self, weight: Any) -> tuple[int, ...]:
        source = self._all_weights[weight.position] if isinstance(weight, Tracked) else weight
        return tuple(source.shape)

    def _linear(self, weight: Any, bias: Any = None) -> nn.Module:
        if len(self._shape(weight)) != 2:
            raise Unsupported("it knows no linear layer whose weight is a vector")
        outputs, inputs = self._shape(weight)
        return self._with(nn.Linear(inputs, outputs, device="meta"), weight=weight, bias=bias)

    def _embedding(self, weight: Any, **options: Any) -> nn.Module:
        if any(options.get(name) is not None for name in ("padding_idx", "max_norm")):
            raise Unsupported("it is wrong for embeddings with padding_idx or max_norm")
        words, width = self._shape(weight)
        return self._with(nn.Embedding(words, width, device="meta"), weight=weight)

    def _convolution(
        self,
        rank: int,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> nn.Module:
        outputs, inputs, *kernel = self._shape(weight)
        padding = (0,) * rank if padding == "valid" else padding
        if padding == "same":
            spacing = [dilation] * rank if isinstance(dilation, int) else dilation
            reach = [d * (k - 1) for d, k in zip(spacing, kernel, strict=True)]
            if any(length % 2 for length in reach):
                raise Unsupported("it knows no uneven padding='same'")
            padding = tuple(length // 2 for length in reach)
        layer = getattr(nn, f"Conv{rank}d")(
            inputs * groups, outputs, kernel, stride, padding, dilation, groups, device="meta"
        )
        return self._with(layer, weight=weight, bias=bias)

    def _transposed_convolution(
        self,
        rank: int,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> nn.Module:
        if torch.as_tensor(output_padding).any():
            raise Unsupported("it knows no output_padding")
        inputs, outputs, *kernel = self._shape(weight)
        kind, sizes = getattr(nn, f"ConvTranspose{rank}d"), (inputs, outputs * groups, kernel)
        layer = kind(*sizes, stride, padding, groups=groups, dilation=dilation, device="meta")
        return self._with(layer, weight=weight, bias=bias)

    def _batch_norm(self, rank: int, mean: Tensor, variance: Tensor, **options: Any) -> nn.Module:
        if options["training"]:
            raise Unsupported("it has no second-order formula for BatchNorm in training mode")
        layer = getattr(nn, f"BatchNorm{max(rank, 1)}d")(len(mean), options["eps"]).eval()
        layer.running_mean, layer.running_var = self._constant(mean), self._constant(variance)
        weight, bias = options["weight"], options["bias"]
        return self._with(
            layer,
            weight=torch.ones_like(mean) if weight is None else weight,
            bias=torch.zeros_like(mean) if bias is None else bias,
        )

    def _layer_norm(
        self,
        shape: tuple[int, ...],
        normalized_shape: Sequence[int],
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
        *,
        centres: bool = True,
    ) -> nn.Module:
        layout = tuple(normalized_shape)
        if len(layout) == len(shape):
            raise Unsupported("it knows no normalisation across the samples")
        return self._with(Norm(math.prod(layout), layout, eps, centres), weight=weight, bias=bias)

    def _rms_norm(
        self,
        shape: tuple[int, ...],
        normalized_shape: Sequence[int],
        weight: Any = None,
        eps: float | None = None,
    ) -> nn.Module:
        eps = torch.finfo(self._dtype).eps if eps is None else eps
        return self._layer_norm(shape, normalized_shape, weight, None, eps, centres=False)

    def _group_norm(
        self,
        shape: tuple[int, ...],
        num_groups: int,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
    ) -> nn.Module:
        size, layout = math.prod(shape[1:]) // num_groups, (shape[1], *(1 for _ in shape[2:]))
        return self._with(Norm(size, layout, eps, True), weight=weight, bias=bias)

    def _dropout(self, output: Tensor, p: float = 0.5, training: bool = True) -> nn.Module:
        if not training or p == 0:
            return reshaping(output.shape[1:])
        # A slice of the batch would draw other masks, so it is given the replay's.
        mask, layer = (output != 0).to(self._dtype) / (1 - p), nn.Dropout(p)
        running = self._running  # not `self`, whose cycle would keep the masks alive
        vars(layer)["forward"] = lambda x: x * mask[running.rows]
        return layer


def reshaping(shape: Sequence[int]) -> nn.Module:
    """BackPACK files what it backpropagates under a tensor's address, so this returns no view."""
    layer = nn.Flatten()
    vars(layer)["forward"] = lambda x: x.reshape(len(x), *shape).clone()
    return layer


def _average_pool(rank: int, *args: Any, **options: Any) -> nn.Module:
    layer = getattr(nn, f"AvgPool{rank}d")(*args, **options)
    if layer.ceil_mode or not layer.count_include_pad or getattr(layer, "divisor_override", None):
        raise Unsupported("it knows average pooling with its default options only")
    return layer


def _even_pool(before: Sequence[int], after: Sequence[int]) -> nn.Module:
    if any(a % b for a, b in zip(before, after, strict=True)):
        raise Unsupported("it knows no adaptive pooling with uneven windows")
    return _average_pool(len(before), tuple(a // b for a, b in zip(before, after, strict=True)))


def _pad(pad: Sequence[int], mode: str = "constant", value: float | None = None) -> nn.Module:
    if mode != "constant" or min(pad) < 0:
        raise Unsupported("it is wrong for padding other than zeros")
    return Pad(pad, mode, value or 0.0)


def _widened(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def extended(twin: nn.Module) -> nn.Module:
    # Imported late: BackPACK loads torchvision, which takes a second.
    from backpack import extend
    from backpack.context import CTX

    known = len(CTX.hook_handles)
    extend(twin)
    del CTX.hook_handles[known:]
    return twin


@contextmanager
def quietly() -> Iterator[None]:
    """Its warnings are about twins that the user never sees; the checks here cover their causes."""
    with EXCLUSIVE, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
