"""Features of the user's graph that decide what a sample is, and whether an earlier check holds."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from cockpit.capture.calls import Call, Output
from cockpit.capture.graph import Edge, Node, inputs_of, leaf_of, signed, walk
from cockpit.capture.trees import tensors_in

_BY_INDICES = ("IndexBackward", "IndexPutBackward", "IndexPutImplBackward")
_BY_INDEX = ("IndexSelect", "IndexAdd", "IndexCopy", "Gather", "Scatter")


def _keeps_order(index: Tensor | None) -> bool:
    if index is None:
        return True
    if index.dtype == torch.bool:
        return bool(index.all())
    return torch.equal(index.flatten().long(), torch.arange(index.numel(), device=index.device))


def _may_move_samples(node: Node) -> bool:
    name, source = node.name(), node.next_functions[0][0] if node.next_functions else None
    if source is not None and leaf_of(source) is not None:
        return False  # a lookup in a table of weights
    if name.startswith(_BY_INDICES):
        return not _keeps_order(node._saved_indices[0])
    if name.startswith(_BY_INDEX):
        axis = signed(node._saved_dim) % max(len(Edge(node, 0).shape), 1)
        return axis <= name.startswith("IndexSelect") and not _keeps_order(node._saved_index)
    return name.startswith(("MaskedSelect", "MaskedScatter"))


def routes_by_data(nodes: Iterable[Node]) -> bool:
    """Whether indices decide where a sample goes, so that the next batch may differ."""
    return any(map(_may_move_samples, nodes))


def joins_calls_by_row(root: Edge, output_at: Callable[[Edge], Output | None]) -> bool:
    """Whether the outputs of two calls meet row by row, as in a Siamese network."""
    below: dict[Node, frozenset[Call]] = {}

    def calls_of(edge: Edge) -> frozenset[Call]:
        output = output_at(edge)
        return below.get(edge.node, frozenset()) if output is None else frozenset({output.call})

    for node in walk([root], lambda edge: output_at(edge) is not None):
        operands = [edge for edge in inputs_of(node) if calls_of(edge)]
        groups = set(map(calls_of, operands))
        below[node] = frozenset().union(*groups)
        stacked = node.name() in ("CatBackward0", "StackBackward0") and node._saved_dim == 0
        if len(groups) > 1 and not stacked and not all(edge.is_scalar for edge in operands):
            return True
    return False


def have_equal_inputs(calls: Sequence[Call]) -> bool:
    first, *others = (tensors_in(call.arguments) for call in calls)
    return all(len(first) == len(other) and all(map(torch.equal, first, other)) for other in others)
