"""Answer what an edge of the user's graph is."""

from collections.abc import Sequence

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from cockpit.capture.calls import Output
from cockpit.capture.graph import Edge, inputs_of, leaf_of
from cockpit.capture.recorder import Recorder
from cockpit.capture.rows import reads_data
from cockpit.capture.terms import Term, builtin_term, is_function_of, module_term

_SHORT = 8
# Their result can have samples in it and still have the shape of an operand.
_MAY_HOLD_SAMPLES = ("Expand", "Repeat", "Mm", "Addmm", "Mv", "Bmm", "Convolution", "Native")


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


class GraphReader:
    def __init__(self, recorder: Recorder, tracked: Sequence[Tensor]) -> None:
        self._recorder = recorder
        self._outputs: dict[Edge, Output | None] = {}
        self._loss_at = recorder.loss_at
        self._positions = {id(parameter): i for i, parameter in enumerate(tracked)}

    def output_at(self, edge: Edge) -> Output | None:
        if edge not in self._outputs:
            output = self._recorder.output_at(edge)
            self._outputs[edge] = None if output is None or _is_a_weight(edge, output) else output
        return self._outputs[edge]

    def position(self, edge: Edge) -> int | None:
        """Which of the tracked parameters this is."""
        return self._positions.get(id(leaf_of(edge.node)))

    def is_parameter(self, edge: Edge) -> bool:
        return self.position(edge) is not None

    def is_output(self, edge: Edge) -> bool:
        return self.output_at(edge) is not None

    def is_batch_output(self, edge: Edge) -> bool:
        return self.is_output(edge) and not edge.is_scalar

    def is_source(self, edge: Edge) -> bool:
        """Whether a replay has this tensor."""
        return self.is_output(edge) or self.is_parameter(edge)

    def is_loss_call(self, edge: Edge) -> bool:
        return self._loss_at(edge) is not None

    def term_at(self, edge: Edge) -> tuple[Term, Tensor] | None:
        if found := builtin_term(edge):
            return found
        found = module_term(edge, self._loss_at)
        return found if found and is_function_of(edge, found[1]) else None
