"""Keep a quantity that is about some models only from costing the others anything."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from cockpit.capture.graph import Edge, walk
from cockpit.quantities.base import Quantity, as_need


class Relevance:
    """Looks at the first graph, and at later ones ever more rarely while a quantity is idle.

    Args:
        idle: The keys of those that have nothing to measure, which it keeps up to date.

    Attributes:
        undecided: The keys that wait for the first graph.
    """

    def __init__(self, quantities: Iterable[Quantity], idle: set[str]) -> None:
        self._idle, self._passes = idle, 0
        self._parameters: object = None
        tests = {q.key: [type(as_need(need)).applies_to for need in q.needs] for q in quantities}
        self._tests = {key: [*filter(None, some)] for key, some in tests.items() if any(some)}
        self.undecided = set(self._tests)

    def review(self, roots: Sequence[Tensor], parameters: object) -> None:
        """Before each backward pass. With other `parameters` (after unfreezing) it restarts."""
        self._passes = 1 + self._passes * (parameters is self._parameters)
        doubtful = self._idle | self.undecided
        self._parameters, self.undecided = parameters, set()
        # Powers of two alone would meet the same one of several tasks that take turns.
        if doubtful and any((self._passes - lag).bit_count() <= 1 for lag in (0, 1)):
            nodes = walk(Edge(root.grad_fn, 0) for root in roots if root.grad_fn is not None)
            self._idle -= doubtful
            self._idle.update(k for k in doubtful if not all(t(nodes) for t in self._tests[k]))
