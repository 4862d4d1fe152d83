"""From a probe's axes to the operations at which weights meet the samples."""

from collections.abc import Sequence
from typing import NamedTuple

from cockpit.capture.graph import Edge, Node, inputs_of, operand, walk
from cockpit.capture.reader import reads_data
from cockpit.capture.replay import Replay
from cockpit.engines.layers.weight_side import EMBEDDING, only_rearranges, parameters_below
from cockpit.engines.layout import Layout
from cockpit.engines.sample_axes import AxisReport

# More operations than this between a site and its parameters are a network, not a weight.
_LARGEST_WEIGHT_GRAPH = 48
# Behind a factor that is still zero, these may yet turn out to mix the samples.
_MIXERS = ("Flip", "Roll", "Mean")


class SitePlan(NamedTuple):
    node: int  # its place in the walk of the graph
    operand: int
    layouts: dict[int, Layout]
    parameters: frozenset[int]


class Survey(NamedTuple):
    sites: list[SitePlan]
    unserved: dict[int, str]  # parameters that have a use which is no site, and why
    # Computed from the samples, yet no axis keeps them apart: they are reordered, or interact.
    scrambled: list[Node]
    # A layer had no gradient, as below a zero LoRA factor: look again at the next step.
    provisional: bool


def survey(replay: Replay, axes: AxisReport, batch_size: int) -> Survey:
    nodes, known = replay.nodes, set(replay.nodes)
    weight_side = _weight_side(nodes, axes)
    sites: list[SitePlan] = []
    unserved: dict[int, str] = {}
    for place, node in enumerate(nodes):
        if node in weight_side or not (node in axes.apart or node in axes.mixed):
            continue
        for index in range(len(node.next_functions)):
            edge = operand(node, index)
            if edge.node is None or not (edge.node in weight_side or edge.node not in known):
                continue
            below = frozenset(parameters_below(edge, replay.position))
            if not below:
                continue
            if node in axes.mixed or len(walk([edge])) > _LARGEST_WEIGHT_GRAPH:
                why = "no axis keeps the samples apart where it is used"
                unserved |= dict.fromkeys(below, why)
            else:
                sites.append(SitePlan(place, index, axes.apart[node], below))
    mixed = weight_side & axes.mixed
    # If some lookup keeps the samples apart, the others are of positions, whatever their shape.
    looks_up_samples = any(node.name() == EMBEDDING for node in axes.apart)
    shapes = [] if looks_up_samples else replay.batch.input_shapes
    return Survey(
        sites,
        unserved,
        [n for n in nodes if n in mixed and _holds_samples(n, batch_size, shapes)],
        any(n.name().startswith(_MIXERS) or _uses_a_parameter(n, replay) for n in axes.silent),
    )


def _weight_side(nodes: Sequence[Node], axes: AxisReport) -> set[Node]:
    """Nodes in and below which no sample is to be seen."""
    found: set[Node] = set()
    known = set(nodes)
    for node in nodes:
        below = all(edge.node in found or edge.node not in known for edge in inputs_of(node))
        if below and (node not in axes.apart or only_rearranges(node)):
            found.add(node)
    return found


def _holds_samples(node: Node, batch_size: int, input_shapes: list[tuple[int, ...]]) -> bool:
    """Whether a node that does not keep the samples apart was computed from them all the same."""
    if not reads_data(node):
        return False
    shape = Edge(node, 0).shape
    if node.name() == EMBEDDING:
        return any(sorted(shape[:-1]) == sorted(ids) and len(ids) > 1 for ids in input_shapes)
    return any(length % batch_size == 0 for length in shape[:-1][:2])


def _uses_a_parameter(node: Node, replay: Replay) -> bool:
    if only_rearranges(node):
        return False
    for edge in inputs_of(node):
        while only_rearranges(edge.node):
            edge = operand(edge.node, 0)
        if replay.is_parameter(edge):
            return True
    return False
