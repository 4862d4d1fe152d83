"""A forward pass that was run again, on weights and a graph of Cockpit's own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from cockpit.capture.calls import Call, autocast
from cockpit.capture.graph import Edge, Node, anchor, edge_of, leading_to, leaf_of, walk
from cockpit.capture.micro_batch import MicroBatch
from cockpit.capture.module_state import ModuleState, sandbox
from cockpit.capture.precision import tolerance
from cockpit.capture.randomness import RandomState
from cockpit.capture.rows import find_rows
from cockpit.capture.step import CapturedStep
from cockpit.capture.trees import tensors_in


class Row(NamedTuple):
    """A tensor in which the loss splits into samples, and its shape as the user sees it."""

    edge: Edge
    shape: tuple[int, ...]


class Replay:
    """A forward pass that was run again. `replay()` builds one and checks it against the user's."""

    def __init__(self, step: CapturedStep, batch: MicroBatch) -> None:
        self.batch = batch
        self.stand_ins = dict(step.untracked_weights)
        self.weights: list[Tensor] = [
            nn.Parameter(weight, position in batch.sketches)
            for position, weight in enumerate(step.weights)
        ]
        self.stand_ins.update(zip(map(id, step.parameters), self.weights, strict=True))
        self.active = sorted(batch.sketches)
        self.loss = step.weights[0].new_zeros(())
        self.rows: list[Row] = []
        self.tops: list[Edge] = []
        self.other_rows: list[Row] = []  # of the calls that the batch's focus leaves out
        self.has_penalty = self.entangled = self.resampled = self.drew_randomness = False
        self.gradient: dict[int, Tensor] = {}
        self.row_gradients: list[Tensor] = []
        # Forward hooks for every module, which an engine may add before the pass.
        self.forward_hooks: list[Callable[..., Any]] = []
        self._positions = {id(weight): i for i, weight in enumerate(self.weights)}
        self._module_outputs: dict[Edge, tuple[int, ...]] = {}

    def position(self, edge: Edge) -> int | None:
        return self._positions.get(id(leaf_of(edge.node)))

    def is_parameter(self, edge: Edge) -> bool:
        return self.position(edge) is not None

    @cached_property
    def nodes(self) -> list[Node]:
        """The model's part of the graph, as far as it leads to a tracked parameter."""
        return leading_to(walk(self.tops), self.is_parameter)

    @cached_property
    def tolerance(self) -> float:
        return tolerance(walk([edge_of(self.loss)]))

    def differentiate(
        self,
        outputs: Sequence[Any],
        seeds: Sequence[Tensor],
        *,
        create_graph: bool = False,
        last: bool = False,
    ) -> tuple[dict[int, Tensor], list[Tensor]]:
        """The gradients of the parameters that get one, and those of the rows."""
        inputs: list[Any] = [self.weights[i] for i in self.active]
        inputs += [GradientEdge(*row.edge) for row in self.rows]
        found = torch.autograd.grad(
            outputs,
            inputs,
            seeds,
            retain_graph=not last,
            create_graph=create_graph,
            allow_unused=True,
        )
        by_weight = zip(self.active, found, strict=False)
        by_row = zip(self.rows, found[len(self.active) :], strict=True)
        return (
            {i: g.to_dense() for i, g in by_weight if g is not None},
            [row.edge.filled(0) if g is None else g for row, g in by_row],
        )

    @contextmanager
    def running(self, state: ModuleState, call: Call | None, **options: bool) -> Iterator[None]:
        """Put the modules, generators and autocast as they were at the start of a call."""
        with sandbox(state, self.stand_ins, **options), autocast(call.autocast if call else {}):
            if call is not None:
                call.random.restore()
            devices = {weight.device for weight in self.weights}
            before = RandomState(devices, torch_only=True)
            for hook in (*self.forward_hooks, self._note_outputs):
                nn.modules.module.register_module_forward_hook(hook)
            yield
            self.drew_randomness |= not before.matches(RandomState(devices, torch_only=True))

    def _note_outputs(self, module: nn.Module, _args: Any, result: Any) -> None:
        if next(module.parameters(), None) is not None:
            for tensor in tensors_in(result):
                if tensor.grad_fn is not None and not (edge := edge_of(anchor(tensor))).is_scalar:
                    self._module_outputs[edge] = tuple(tensor.shape)

    def find_rows_below(self, scalar: Tensor) -> None:
        """For a loss that was computed where Cockpit cannot see: in the model or a closure."""
        cut = find_rows([edge_of(scalar)], self._module_outputs.__contains__, self.is_parameter)
        for edge in cut.rows:
            self.add_row(Row(edge, self._module_outputs.get(edge, edge.shape)))
        if not cut.rows and any(shape[0] == 1 for shape in self.batch.input_shapes[:1]):
            self.add_row(Row(edge_of(scalar), (1,)))  # one sample, with one output
        else:
            self.has_penalty |= bool(cut.shared)
            self.entangled |= cut.entangled

    def add_row(self, row: Row) -> None:
        if all(row.edge != known.edge for known in self.rows):
            self.rows.append(row)

    def forget_modules(self) -> None:
        self._module_outputs.clear()
        self.forward_hooks.clear()
