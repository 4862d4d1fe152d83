"""Find where a loss splits into samples.

*Rows* are the last tensors before the loss in which the model has a hand: usually its output.
Whatever reaches a parameter without passing through them belongs to no sample.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cockpit.capture.graph import Edge, Node, inputs_of, walk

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
    reached = dict.fromkeys([*roots, *(edge for node in above for edge in inputs_of(node))])
    return Cut(
        rows=[edge for edge in reached if is_row(edge)],
        shared=[edge for edge in reached if is_parameter(edge)],
        entangled=any(node in meetings and not node.name().startswith(_SUMS) for node in above),
    )
