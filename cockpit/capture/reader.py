"""Answer what an edge of the user's graph is."""

from collections.abc import Sequence

from torch import Tensor

from cockpit.capture.graph import Edge, leaf_of
from cockpit.capture.recorder import Recorder
from cockpit.capture.terms import Term, builtin_term, is_function_of, module_term


class GraphReader:
    def __init__(self, recorder: Recorder, tracked: Sequence[Tensor]) -> None:
        self.output_at = recorder.output_at
        self._loss_at = recorder.loss_at
        self._positions = {id(parameter): i for i, parameter in enumerate(tracked)}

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
