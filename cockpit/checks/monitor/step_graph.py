"""The user's graph, read before the backward pass frees what it saved."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Sequence
from functools import cached_property

from torch import Tensor, nn

from cockpit.capture.calls import Call, Output
from cockpit.capture.criteria import Criterion, criteria
from cockpit.capture.fsdp import shards_by_form
from cockpit.capture.graph import CHECKPOINT, COMPILED, LEAF, RESHAPES, Edge, Node, inputs_of, walk
from cockpit.capture.recorder import Recorder
from cockpit.capture.terms import constant_factor

REARRANGEMENTS = RESHAPES | {
    f"{name}Backward0" for name in ("T", "Transpose", "Permute", "Slice", "Select", "Expand")
}
_CALLS_KEPT, _PARTS_KEPT = 2, 32
_STEP_FUNCTIONS = tuple(f"{name}Backward" for name in ("Round", "Floor", "Ceil", "Trunc", "Sign"))
_PRODUCTS = ("AddmmBackward", "MmBackward", "BmmBackward", "MvBackward", "LinearBackward")


def is_product(node: Node) -> bool:
    return node.name().startswith(_PRODUCTS)


class TrainingCalls(deque[Call]):
    """The last calls for training since a backward pass.

    Attributes:
        first_part: If the model is called by its parts, the one that gets the batch.
        sizes: Of the inputs of all those that took a batch in training mode.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(maxlen=_PARTS_KEPT)
        self.model = model
        self.first_part: nn.Module | None = None
        self.sizes: Counter[int] = Counter()

    def add(self, call: Call) -> None:
        self.append(call)
        if call.module is not self.model:
            self.first_part = call.module if self.first_part is None else self.first_part
        elif len(self) > _CALLS_KEPT:
            self.popleft()
        self.sizes[call.first_size] += call.module.training and self.takes_batches(call)

    def clear(self) -> None:
        super().clear()
        self.sizes.clear()

    def takes_batches(self, call: Call) -> bool:
        return call.module is self.model or call.module is self.first_part

    def with_the_batch(self) -> Call | None:
        return next(filter(self.takes_batches, reversed(self)), None)


class StepGraph:
    """The nodes below the loss, operands first.

    Attributes:
        weights: The parameters that a node takes, as they are or rearranged.
        data: Its other operands that need a gradient.
        depth: The most weight matrices on a path from a node to the loss, without its own.
        outputs: What the model returned, by its place in the graph.
        values: Those tensors themselves, at an inspection.
    """

    def __init__(self, roots: Sequence[Tensor], recorder: Recorder) -> None:
        tops = [Edge(root.grad_fn, root.output_nr) for root in roots if root.grad_fn is not None]
        self.tops, self.nodes = tops, walk(tops)
        self.outputs: dict[Edge, Output] = {}
        self.values: dict[Edge, Tensor] = {}
        for node in self.nodes:
            if (label := recorder.label_of(node)) is not None:
                self.outputs |= {Edge(node, slot): found for slot, found in label.outputs.items()}
                self.values |= {Edge(node, slot): found for slot, found in label.values.items()}
        self.weights: dict[Node, list[nn.Parameter]] = {}
        self.data: dict[Node, list[Edge]] = {}
        self.consumers: dict[Node, list[Node]] = defaultdict(list)
        self.depth: dict[Node, int] = dict.fromkeys(self.nodes, 0)
        self._shards = shards_by_form(recorder.model)
        self._link()
        names = {node.name() for node in self.nodes}
        self.compiled = COMPILED in names
        self.opaque = self.compiled or CHECKPOINT in names

    def _parameter_at(self, leaf: Node) -> nn.Parameter:
        """FSDP2 computes with a whole copy of it."""
        return self._shards.get(leaf.variable, leaf.variable)

    def _link(self) -> None:
        stands_for: dict[Node, nn.Parameter] = {}
        for node in self.nodes:
            name, operands = node.name(), inputs_of(node)
            if name == LEAF and isinstance(node.variable, nn.Parameter):
                stands_for[node] = self._parameter_at(node)
            elif name in REARRANGEMENTS and operands and operands[0].node in stands_for:
                stands_for[node] = stands_for[operands[0].node]
            else:
                self.weights[node] = [stands_for[e.node] for e in operands if e.node in stands_for]
                self.data[node] = [edge for edge in operands if edge.node not in stands_for]
        for node in reversed(self.data):
            below = self.depth[node] + any(weight.ndim > 1 for weight in self.weights[node])
            for edge in self.data[node]:
                self.consumers[edge.node].append(node)
                self.depth[edge.node] = max(self.depth[edge.node], below)

    @cached_property
    def terms(self) -> list[Criterion]:
        """The known loss functions."""
        roots = [Edge(node, 0) for node in self.data if not self.consumers[node]]
        return criteria(roots, self.value_at)

    def parameter_depths(self) -> dict[nn.Parameter, int]:
        depths: dict[nn.Parameter, int] = {}
        for node, weights in self.weights.items():
            for weight in weights:
                depths[weight] = max(depths.get(weight, 0), self.depth[node])
        return depths

    def switched_off(self) -> set[Node]:
        """The terms of the loss whose factor is zero."""
        products = (node for node in self.nodes if node.name().startswith("MulBackward"))
        return {
            node
            for node in products
            if Edge(node, 0).is_scalar and len(inputs_of(node)) == 1
            if constant_factor(node, int(node.next_functions[0][0] is None), 1) == 0
        }

    def reached(self, without: Collection[Node] = ()) -> set[nn.Parameter]:
        """The parameters to which a gradient can flow. None passes a step function."""
        steps = {n for n in self.nodes if n in without or n.name().startswith(_STEP_FUNCTIONS)}
        nodes = walk(self.tops, lambda edge: edge.node in steps) if steps else self.nodes
        return {self._parameter_at(node) for node in nodes if node.name() == LEAF}

    def calls(self) -> list[Call]:
        """Those that the loss depends on."""
        return list(dict.fromkeys(output.call for output in self.outputs.values()))

    def source(self, edge: Edge) -> Edge:
        """The tensor that this one only rearranges."""
        while edge.node.name() in REARRANGEMENTS and self.data.get(edge.node):
            edge = self.data[edge.node][0]
        return edge

    def value_at(self, edge: Edge) -> Tensor | None:
        """Known if it is an output of the model, in the same order."""
        shape = edge.shape
        while edge not in self.values:
            if edge.node.name() not in RESHAPES or not self.data.get(edge.node):
                return None
            edge = self.data[edge.node][0]
        return self.values[edge].reshape(shape)
