"""Write out the simple operations between two tensors of a graph, so that they can run again."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cockpit.capture.graph import RESHAPES, Edge, operand, signed

Operation = Callable[[Tensor], Tensor]


class Link(NamedTuple):
    name: str
    apply: Operation
    moves_elements: bool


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


_ACTIVATIONS: dict[str, Operation] = {
    "ReluBackward0": torch.relu,
    "SigmoidBackward0": torch.sigmoid,
    "TanhBackward0": torch.tanh,
}


def _link(edge: Edge) -> Link | None:
    name, dtype = edge.node.name(), edge.dtype
    if name == "LogSoftmaxBackward0":
        axis = signed(edge.node._saved_dim)
        return Link(name, lambda x: x.to(dtype).log_softmax(axis), False)
    if name in _ACTIVATIONS:
        return Link(name, _ACTIVATIONS[name], False)
    if name == "ToCopyBackward0":
        device = edge.node._input_metadata[0].device
        return Link(name, lambda x: x.to(device, dtype), False)
    move = _rearrangement(edge)
    return None if move is None else Link(name, move, True)


class Chain(NamedTuple):
    """Operations from a tensor of the given shape upward, in the order in which they run."""

    shape: tuple[int, ...]
    links: list[Link]

    def __call__(self, tensor: Tensor) -> Tensor:
        tensor = tensor.reshape(self.shape)
        for link in self.links:
            tensor = link.apply(tensor)
        return tensor

    def move(self, labels: Tensor) -> Tensor:
        """Where each element of the starting tensor ends up."""
        return Chain(self.shape, [link for link in self.links if link.moves_elements])(labels)


def follow(edge: Edge, stop: Callable[[Edge], bool]) -> tuple[Chain, Edge]:
    """The longest chain that ends at `edge`, and the edge at which it starts."""
    links: list[Link] = []
    while not stop(edge) and (link := _link(edge)) is not None:
        links.append(link)
        edge = operand(edge.node, 0)
    return Chain(edge.shape, links[::-1]), edge
