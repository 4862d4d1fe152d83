"""Read the user's graph: what an edge is, and where the loss splits into samples.

*Rows* are the last tensors before the loss in which the model has a hand: usually its output.
Whatever reaches a parameter without passing through them belongs to no sample.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from cockpit.capture.calls import Output
from cockpit.capture.graph import (
    Chain,
    Edge,
    Leaves,
    Node,
    edge_of,
    follow,
    inputs_of,
    is_custom,
    leaf_of,
    signed,
    walk,
)
from cockpit.capture.recorder import Recorder
from cockpit.capture.terms import Term, builtin_term, is_function_of, module_term, summands
from cockpit.errors import Skip
from cockpit.transfers import Reading

_LOOKUPS = ("EmbeddingBackward", "EmbeddingBagBackward", "IndexBackward", "IndexSelectBackward")
_SUMS = ("AddBackward", "SubBackward")


class Cut(NamedTuple):
    rows: list[Edge]
    shared: list[Edge]  # parameters that are also reached past the rows: a penalty
    entangled: bool  # such a parameter scales the samples' loss, and is not just added to it


def reads_data(node: Node) -> bool:
    """Whether an operation's result takes its shape from an operand that needs no gradient."""
    # TorchScript's fused nodes have no edge at all for such an operand.
    if node.name().startswith(_LOOKUPS) or node.name().endswith("DifferentiableGraphBackward"):
        return True
    if all(source is not None for source, _ in node.next_functions):
        return False
    shape = Edge(node, 0).shape
    return bool(shape) and all(edge.shape != shape for edge in inputs_of(node))


def find_rows(
    roots: Sequence[Edge], is_output: Callable[[Edge], bool], is_parameter: Callable[[Edge], bool]
) -> Cut:
    """Descend from the roots to known outputs, or to where a parameter meets the data."""
    nodes = walk(roots, is_output)
    edges = [*roots, *(edge for node in nodes for edge in inputs_of(node))]
    batch_sizes = {size for edge in edges if is_output(edge) for size in edge.shape[:2]}
    per_sample: set[Node] = set()
    trainable: set[Node] = set()
    meetings: set[Node] = set()

    def has_samples(edge: Edge) -> bool:
        return is_output(edge) or edge.node in per_sample

    def has_weights(edge: Edge) -> bool:
        return is_parameter(edge) or edge.node in trainable

    for node in nodes:
        operands = inputs_of(node)
        if any(has_weights(edge) for edge in operands):
            trainable.add(node)
        if any(has_samples(edge) for edge in operands) or (
            operands
            and reads_data(node)
            and (not batch_sizes or Edge(node, 0).shape[0] in batch_sizes)
        ):
            per_sample.add(node)
            if any(has_weights(edge) and not has_samples(edge) for edge in operands):
                meetings.add(node)

    def is_row(edge: Edge) -> bool:
        return is_output(edge) or (edge.node in meetings and not edge.is_scalar)

    above = walk(roots, is_row)
    if fused := next((node for node in above if node in meetings and is_custom(node)), None):
        raise Skip(
            f"{fused.name()} goes from the last layer's input straight to the loss, which hides "
            "each sample's part in that layer; leave its weights out with `parameters=`"
        )
    reached = dict.fromkeys([*roots, *(edge for node in above for edge in inputs_of(node))])
    return Cut(
        rows=[edge for edge in reached if is_row(edge)],
        shared=[edge for edge in reached if is_parameter(edge)],
        entangled=any(node in meetings and not node.name().startswith(_SUMS) for node in above),
    )


_BY_INDICES = ("IndexBackward", "IndexPutBackward", "IndexPutImplBackward")
_BY_INDEX = ("IndexSelect", "IndexAdd", "IndexCopy", "Gather", "Scatter")


def _keeps_order(index: Tensor | None) -> bool:
    if index is None:
        return True
    if index.dtype == torch.bool:
        return bool(index.all())
    return torch.equal(index.flatten().long(), torch.arange(index.numel(), device=index.device))


def picks_by_index(node: Node) -> bool:
    return node.name().startswith((*_BY_INDICES, *_BY_INDEX))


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


_SHORT = 8
# Their result can have samples in it and still have the shape of an operand.
_MAY_HOLD_SAMPLES = (
    *("Expand", "Repeat", "Mm", "Addmm", "Linear", "Mv", "Bmm", "Convolution", "Native", "Fused"),
)


def _is_a_weight(edge: Edge, output: Output) -> bool:
    """Whether a model returned something made of parameters alone, such as a policy's spread."""
    if edge.is_scalar or any(output.call.edges):
        return False
    seen, pending = 0, [edge.node]
    while pending:
        node, seen = pending.pop(), seen + 1
        opaque = isinstance(node, BackwardCFunction) or node.name().startswith(_MAY_HOLD_SAMPLES)
        if seen > _SHORT or opaque or (inputs_of(node) and reads_data(node)):
            return False
        pending += [below.node for below in inputs_of(node)]
    return edge.shape not in output.call.input_shapes


class GraphReader(Leaves):
    def __init__(self, recorder: Recorder, tracked: Sequence[Tensor]) -> None:
        super().__init__(tracked)
        self._recorder = recorder
        self._outputs: dict[Edge, Output | None] = {}

    def output_at(self, edge: Edge) -> Output | None:
        if edge not in self._outputs:
            output = self._recorder.output_at(edge)
            self._outputs[edge] = None if output is None or _is_a_weight(edge, output) else output
        return self._outputs[edge]

    def is_output(self, edge: Edge) -> bool:
        return self.output_at(edge) is not None

    def is_batch_output(self, edge: Edge) -> bool:
        return self.is_output(edge) and not edge.is_scalar

    def is_source(self, edge: Edge) -> bool:
        """Whether a replay has this tensor."""
        return self.is_output(edge) or self.is_parameter(edge)

    def is_loss_call(self, edge: Edge) -> bool:
        return self._recorder.loss_at(edge) is not None

    def term_at(self, edge: Edge) -> tuple[Term, Tensor] | None:
        if found := builtin_term(edge):
            return found
        found = module_term(edge, self._recorder.loss_at)
        return found if found and is_function_of(edge, found[1]) else None


_LAYERS = ("AddmmBackward", "MmBackward", "LinearBackward", "ConvolutionBackward")


class LossParts(NamedTuple):
    """Numbers that sum to one term of the loss, and the way to them from the model's output."""

    reading: Reading
    chain: Chain
    has_class_axis: bool
    output_shape: tuple[int, ...] | None  # if the chain starts at the output of a call
    starts_at_layer: bool

    @property
    def values(self) -> Tensor:
        return self.reading.values[0]


def read_loss_parts(root: Edge, weight: float, reader: GraphReader) -> list[LossParts] | None:
    """The parts of every term that depends on the samples, or None if one of them is unknown."""
    found = []
    for edge, factor in summands(root, weight, reader.is_loss_call):
        recognised = reader.term_at(edge)
        if recognised is None:
            if find_rows([edge], reader.is_batch_output, reader.is_parameter).rows:
                return None
            continue
        term, prediction = recognised
        chain, start = follow(edge_of(prediction), reader.is_output)
        if reader.is_parameter(start):
            continue
        values = term.parts(prediction.detach())
        if values is None:
            return None
        without_classes = (*prediction.shape[:1], *prediction.shape[2:])
        has_class_axis = prediction.ndim > 1 and values.shape == without_classes
        if not has_class_axis and values.shape != prediction.shape[: values.ndim]:
            return None
        output = reader.output_at(start)
        shape, at_layer = output and output.shape, start.node.name().startswith(_LAYERS)
        found.append(LossParts(Reading([values * factor]), chain, has_class_axis, shape, at_layer))
    return found or None
