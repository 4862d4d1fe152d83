"""Read autograd graphs, and rerun or differentiate parts of them without PyTorch's engine.

Calling a node by hand fires none of the user's hooks and frees nothing, so their own backward
pass finds the graph as they built it.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cockpit.capture.fsdp import FSDP_GATE, is_released
from cockpit.capture.reachable import is_trusted
from cockpit.capture.trees import tensors_in
from cockpit.errors import Skip
from cockpit.internals import Feature, has

# A node's saved tensors are attributes that differ by operation, so it has no useful type.
Node = Any

# These keep the order of the elements.
RESHAPES = frozenset(
    f"{name}Backward{overload}"
    for name in ("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias", "Clone")
    for overload in range(3)
) | {"ToCopyBackward0"}
LEAF = "torch::autograd::AccumulateGrad"
COMPILED = "CompiledFunctionBackward"
CHECKPOINT = "CheckpointFunctionBackward"
RECOMPUTED = "RecomputedBackward"
DDP_SINK = "_DDPSinkBackward"
# Marks a custom Function whose backward was seen to return a gradient without a graph.
CUT = "cockpit.cut"
# Marks one that was made in a sandbox, and has its only backward pass in the same.
SANDBOXED = "cockpit.sandboxed"
OR_A_CLOSURE = (
    "or, where your own loop has `with cockpit(step, info)`, pass info={'closure': ...}, a "
    "function that reruns the forward pass to the loss"
)
_SEES_STEPS, _SEES_SAVED_TENSORS = has(Feature.STEPS), has(Feature.SAVED_TENSORS)
_ONCE_DIFFERENTIABLE = torch.autograd.function.once_differentiable(print).__code__


class Edge(NamedTuple):
    """A tensor's place in the graph: which output of which operation it is."""

    node: Node
    slot: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.node._input_metadata[self.slot].shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.node._input_metadata[self.slot].dtype

    @property
    def device(self) -> torch.device:
        return self.node._input_metadata[self.slot].device

    @property
    def is_scalar(self) -> bool:
        return self.shape in ((), (1,))

    def filled(self, value: float) -> Tensor:
        """A constant tensor like the one at this edge."""
        return torch.full(self.shape, value, dtype=self.dtype, device=self.device)


def is_custom(node: Node) -> bool:
    """Whether its backward formula is code of the user's, or of a library's beside PyTorch."""
    if not hasattr(node, "_forward_cls"):
        return False
    is_an_operator = node.name().startswith("GeneratedBackwardFor")
    return is_an_operator or not is_trusted(node._forward_cls.__module__)


def has_graph(tensor: Tensor) -> bool:
    """A view that a Function's `forward` took claims to require a gradient, but leads nowhere."""
    is_stranded = tensor.grad_fn is None and tensor._base is not None and tensor._base.requires_grad
    return tensor.requires_grad and not is_stranded


def has_second_derivative(node: Node) -> bool:
    """A custom Function may cut the graph of its gradient, and products would then be wrong."""
    if not hasattr(node, "_forward_cls") or node.name() == RECOMPUTED:
        return True
    if (
        getattr(node._forward_cls.backward, "__code__", None) is _ONCE_DIFFERENTIABLE
        or CUT in node.metadata
    ):
        return False
    kept = [t for t in (*node.saved_tensors, *vars(node).values()) if isinstance(t, Tensor)]
    detached = sum(t.is_floating_point() and not has_graph(t) for t in kept)
    # A fused loss keeps its finished gradient, and nothing else.
    keeps = detached or any(isinstance(value, np.ndarray) for value in vars(node).values())
    reduces = all(len(Edge(node, 0).shape) < len(edge.shape) for edge in inputs_of(node)[:1])
    is_fused = keeps and reduces and not any(map(has_graph, kept))
    return not is_fused and detached <= sum(source is None for source, _ in node.next_functions)


class NoSecondDerivative(Skip):
    def __init__(self, detail: str, functions: Iterable[type] = ()) -> None:
        self.functions = set(functions)  # those that are known to be the cause
        super().__init__(
            f"PyTorch has no second derivative for a part of this model or loss ({detail}); "
            "replace that operation, or leave curvature out with quantities='economy'"
        )


def require_second_derivative(nodes: Iterable[Node]) -> None:
    if cut := [node for node in nodes if not has_second_derivative(node)]:
        detail = f"{cut[0].name()} cuts the graph of its gradient"
        raise NoSecondDerivative(detail, (node._forward_cls for node in cut))


def leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass would write."""
    nodes = walk([edge_of(loss)]) if loss.grad_fn is not None else []
    return [node.variable for node in nodes if node.name() == LEAF]


def in_backward_pass() -> bool:
    return _SEES_STEPS and torch._C._current_graph_task_id() != -1


def edge_of(tensor: Tensor) -> Edge:
    found = torch.autograd.graph.get_gradient_edge(tensor)
    return Edge(found.node, found.output_nr)


def anchor(tensor: Tensor) -> Tensor:
    """The tensor that this one merely reshapes, or itself.

    A view's own node drops out of the graph when the view is changed in place. Its base's stays.
    """
    base = tensor._base
    if (
        base is not None
        and base.grad_fn is not None
        and base.numel() == tensor.numel()
        and base.is_contiguous()
        and tensor.is_contiguous()
    ):
        return base
    return tensor


def inputs_of(node: Node) -> list[Edge]:
    """The operands that need a gradient."""
    return [Edge(*pair) for pair in node.next_functions if pair[0] is not None]


def operands_of(node: Node) -> dict[int, Edge]:
    """The same, by their position among all."""
    return {i: Edge(*pair) for i, pair in enumerate(node.next_functions) if pair[0] is not None}


def operand(node: Node, position: int) -> Edge:
    return Edge(*node.next_functions[position])


def leaf_of(node: Node) -> Tensor | None:
    return node.variable if node.name() == LEAF else None


class Leaves:
    """Finds the tracked parameters in a graph."""

    def __init__(self, tracked: Iterable[Tensor]) -> None:
        self._positions = {id(parameter): i for i, parameter in enumerate(tracked)}

    def position(self, edge: Edge) -> int | None:
        return self.position_of(leaf_of(edge.node))

    def position_of(self, parameter: Tensor | None) -> int | None:
        return self._positions.get(id(parameter))

    def is_parameter(self, edge: Edge) -> bool:
        return self.position(edge) is not None


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def unpack_hooks(node: Node) -> list[Any]:
    """Checkpointing or offloading, where it stands between the node and what it saved."""
    saved = (getattr(node, name) for name in _saved_names(node.__class__))
    tensors = (t for one in saved for t in (one if isinstance(one, tuple) else [one]))
    if not _SEES_SAVED_TENSORS:  # so any of them may have one
        return [None for t in tensors if t is not None]
    return [t.unpack_hook for t in tensors if t is not None and t.unpack_hook is not None]


def saved(node: Node, name: str) -> Tensor | None:
    """None where reading it would recompute, or where it was overwritten."""
    try:
        tensor = None if unpack_hooks(node) else getattr(node, f"_saved_{name}", None)
    except RuntimeError:
        return None
    is_readable = isinstance(tensor, Tensor) and not (tensor.is_nested or is_released(tensor))
    return tensor.detach() if is_readable else None  # type: ignore[union-attr]


def uses_released_memory(node: Node) -> bool:
    if unpack_hooks(node):
        return False
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        kept: Any = node.saved_tensors
    else:
        kept = [getattr(node, name.removeprefix("_raw")) for name in _saved_names(node.__class__)]
    return any(map(is_released, tensors_in(kept)))


def signed(value: int) -> int:
    """Nodes report a saved negative integer as its unsigned 64-bit pattern."""
    return value - 2**64 if value >= 2**63 else value


def walk(roots: Iterable[Edge], stop: Callable[[Edge], bool] | None = None) -> list[Node]:
    """Every node below the roots, operands before their consumers, in a reproducible order."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(edge, False) for edge in reversed(list(roots))]
    while stack:
        edge, finished = stack.pop()
        if finished:
            order.append(edge.node)
        elif edge.node not in seen and not (stop and stop(edge)):
            seen.add(edge.node)
            stack.append((edge, True))
            stack.extend((child, False) for child in reversed(inputs_of(edge.node)))
    return order


def leading_to(nodes: Sequence[Node], is_end: Callable[[Edge], bool]) -> list[Node]:
    """Those nodes of a `walk` from which an end can be reached."""
    kept: dict[Node, None] = {}
    for node in nodes:
        if any(edge.node in kept or is_end(edge) for edge in inputs_of(node)):
            kept[node] = None
    return list(kept)


def call_node(node: Node, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """One operation's backward formula: a gradient per operand, in that operand's shape."""
    if node.name() == FSDP_GATE:
        return list(gradients)
    if node.name() in (COMPILED, CHECKPOINT):
        raise Skip(
            "the loss depends on compiled code that is no call of the model; compile the model "
            f"alone, with `torch.compile(model)`, {OR_A_CLOSURE}"
        )
    if "CppNode" in node.name():
        raise Skip(
            f"{node.name()} may overwrite what it saved; "
            f"compute the loss in the model's `forward`, {OR_A_CLOSURE}"
        )
    edges = [Edge(*pair) for pair in node.next_functions]
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        results = _call_custom(node, gradients, edges)
    elif (seed := gradients[0]) is not None and seed.requires_grad and _is_a_norm_of_zeros(node):
        results = _call_norm(node, seed)
    else:
        returned = node(*gradients)
        results = list(returned) if isinstance(returned, tuple) else [returned]
    return [
        None if result is None or edge.node is None else _fit(result, edge)
        for result, edge in zip(results, edges, strict=True)
    ]


def _is_a_norm_of_zeros(node: Node) -> bool:
    if node.name() not in ("LinalgVectorNormBackward0", "DistBackward0"):
        return False
    order = node._saved_p if node.name() == "DistBackward0" else node._saved_ord
    return order == 2 and not node._saved_self.is_complex() and not node._saved_result.all()


def _call_norm(node: Node, seed: Tensor) -> list[Tensor | None]:
    """x · seed / ‖x‖, with the quotient's limit at 0, where PyTorch loses the curvature of ‖x‖²."""
    x, norm, top = node._saved_self, node._saved_result, edge_of(seed)
    # In ‖x‖ · ‖x‖, the seed depends on another node for the same norm.
    alike = (n for n in walk([top]) if inputs_of(n) == inputs_of(node) and _is_a_norm_of_zeros(n))
    results = {Edge(n, 0) for n in alike if Edge(n, 0).shape == norm.shape}
    is_zero = norm == 0
    limit = sum(pull([(top, is_zero.to(seed))], results).values(), torch.zeros_like(norm))
    factor = torch.where(is_zero, limit, seed / (norm + is_zero))
    if node.name() == "DistBackward0":
        return [gradient := (x - node._saved_other) * factor, -gradient]
    axes = [signed(axis) % max(x.ndim, 1) for axis in node._saved_dim or range(x.ndim)]
    return [x * factor.reshape([1 if axis in axes else n for axis, n in enumerate(x.shape)])]


def _call_custom(
    node: Node, gradients: Sequence[Tensor | None], edges: list[Edge]
) -> list[Tensor | None]:
    filled = [Edge(node, i).filled(0) if g is None else g for i, g in enumerate(gradients)]
    returned = node.apply(*filled)
    returned = returned if isinstance(returned, tuple) else (returned,)
    # It returns a value per argument, but has an edge per tensor only.
    wanted = (g for g, needed in zip(returned, node.needs_input_grad, strict=False) if needed)
    return [None if edge.node is None else next(wanted) for edge in edges]


def _fit(gradient: Tensor, edge: Edge) -> Tensor:
    dense = gradient.to_dense() if gradient.is_sparse else gradient
    return dense.sum_to_size(edge.shape).to(edge.dtype)


def pull(
    seeds: Iterable[tuple[Edge, Tensor]],
    ends: Collection[Edge],
    call: Callable[[Node, Sequence[Tensor | None]], Sequence[Tensor | None]] = call_node,
) -> dict[Edge, Tensor]:
    """Partial derivatives: backpropagate the seeds as far as the ends, and no further."""
    pending: dict[Edge, Tensor] = {}

    def send(edge: Edge, gradient: Tensor) -> None:
        pending[edge] = pending[edge] + gradient if edge in pending else gradient

    for edge, gradient in seeds:
        send(edge, gradient)
    for node in reversed(leading_to(walk(list(pending), ends.__contains__), ends.__contains__)):
        outputs = [Edge(node, slot) for slot in range(len(node._input_metadata))]
        gradients = [None if edge in ends else pending.pop(edge, None) for edge in outputs]
        if any(gradient is not None for gradient in gradients):
            for position, result in enumerate(call(node, gradients)):
                if result is not None:
                    send(operand(node, position), result)
    return {edge: pending[edge] for edge in ends if edge in pending}


Operation = Callable[[Tensor], Tensor]


def _rearrangement(edge: Edge) -> Operation | None:
    node, shape = edge.node, edge.shape
    name = node.name()
    if name in RESHAPES:
        return lambda x: x.reshape(shape)
    if name == "ExpandBackward0":
        return lambda x: x.expand(shape)
    if name == "TBackward0":
        return Tensor.t
    if name == "TransposeBackward0":
        first, second = signed(node._saved_dim0), signed(node._saved_dim1)
        return lambda x: x.transpose(first, second)
    if name == "PermuteBackward0":
        order = [signed(axis) for axis in node._saved_dims]
        return lambda x: x.permute(order)
    if name == "SelectBackward0":
        axis, index = signed(node._saved_dim), signed(node._saved_index)
        return lambda x: x.select(axis, index)
    if name == "SliceBackward0":
        bounds = [node._saved_dim, node._saved_start, node._saved_end, node._saved_step]
        arguments = [None if bound is None else signed(bound) for bound in bounds]
        return lambda x: torch.ops.aten.slice(x, *arguments)
    return None


# Each with the arguments that its node saves.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "Relu": (torch.relu, ()),
    "Sigmoid": (torch.sigmoid, ()),
    "Tanh": (torch.tanh, ()),
    "Silu": (F.silu, ()),
    "Mish": (F.mish, ()),
    "Hardswish": (F.hardswish, ()),
    "LogSigmoid": (F.logsigmoid, ()),
    "Gelu": (F.gelu, ("approximate",)),
    "Softplus": (F.softplus, ("beta", "threshold")),
    "Hardtanh": (F.hardtanh, ("min_val", "max_val")),
    "LeakyRelu": (F.leaky_relu, ("negative_slope",)),
    "Celu": (F.celu, ("alpha",)),
    "Elu": (torch.ops.aten.elu, ("alpha", "scale", "input_scale")),
}


def _conversion(edge: Edge) -> Operation | None:
    """An operation that leaves each element in its place."""
    name, dtype = edge.node.name(), edge.dtype
    if name == "LogSoftmaxBackward0":
        axis = signed(edge.node._saved_dim)
        return lambda x: x.to(dtype).log_softmax(axis)
    if name == "ToCopyBackward0":
        device = edge.node._input_metadata[0].device
        return lambda x: x.to(device, dtype)
    if (kind := name[:-1].removesuffix("Backward")) not in _ACTIVATIONS:
        return None
    function, options = _ACTIVATIONS[kind]
    return partial(function, **{key: getattr(edge.node, f"_saved_{key}") for key in options})


class Chain(NamedTuple):
    """Operations from a tensor of the given shape upward, in the order in which they run."""

    shape: tuple[int, ...]
    links: list[tuple[Operation, bool]]  # each with whether it moves elements

    def __call__(self, tensor: Tensor) -> Tensor:
        tensor = tensor.reshape(self.shape)
        for operation, _ in self.links:
            tensor = operation(tensor)
        return tensor

    def move(self, labels: Tensor) -> Tensor:
        """Where each element of the starting tensor ends up."""
        return Chain(self.shape, [(link, moves) for link, moves in self.links if moves])(labels)


def follow(edge: Edge, stop: Callable[[Edge], bool]) -> tuple[Chain, Edge]:
    """The longest chain that ends at `edge`, and the edge at which it starts."""
    links = []
    while not stop(edge):
        if edge.node.name() == FSDP_GATE:
            edge = operand(edge.node, edge.slot)
        elif link := (in_place := _conversion(edge)) or _rearrangement(edge):
            links.append((link, in_place is None))
            edge = operand(edge.node, 0)
        else:
            break
    return Chain(edge.shape, links[::-1]), edge
