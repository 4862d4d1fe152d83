"""What is kept of one backward pass: its call, its losses, and a way to score it again."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture.calls import Call
from cockpit.capture.criteria import difference_below
from cockpit.capture.example_losses import (
    ExampleLosses,
    LossTerm,
    call_below,
    loss_node,
    prediction_edge,
    prediction_of,
)
from cockpit.capture.graph import Edge, Node, follow
from cockpit.capture.micro_batch import Info
from cockpit.capture.recorder import Recorder
from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.checks.monitor.inputs import features
from cockpit.checks.monitor.rows import version_of
from cockpit.checks.monitor.step_graph import TrainingCalls
from cockpit.checks.rerun import Rerun, rerun
from cockpit.errors import Skip
from cockpit.vectors import norms, wide

# From what the model returns to what the loss function gets.
Route = Callable[[Any], Tensor | None]


class Batch:
    """It holds the user's tensors by reference, until `keep` is called.

    Attributes:
        call: The one that got the batch.
        size: The number of examples, or None.
        pulls: Where no loss function is known, the norm of the gradient of each example's output.
    """

    def __init__(
        self,
        roots: Sequence[Tensor],
        info: Info,
        calls: TrainingCalls,
        recorder: Recorder,
        stack: ExitStack,
    ) -> None:
        self.ids, self._given = info.sample_ids, info.individual_losses
        node, self._inside = loss_node(roots, recorder)
        scored = self._inside or (node and call_below(node, recorder))
        self.call = scored if scored and calls.takes_batches(scored) else calls.with_the_batch()
        self._order = self.call and self.call.order
        self.inputs = features(self.call.arguments) if self.call else []
        self._versions = list(map(version_of, self.inputs))
        main = max(self.inputs, key=lambda tensor: tensor.ndim > 1, default=None)
        stated = len(self.ids or ()) or info.batch_size
        self.size = stated or (None if main is None else len(main))
        prediction = node and prediction_of(node)
        self.term = None if prediction is None else LossTerm(node, prediction, self.size, stack)
        self.pulls: Tensor | None = None
        self._route: Route | None = None
        self._graph: Any = node, prediction, recorder

    @property
    def examples(self) -> ExampleLosses | None:
        """After the backward pass. The user's own `individual_losses` come first."""
        read = self.term.read if self.term and self.term.rows else None
        if (given := self._given) is None:
            return read
        losses = wide(given).reshape(len(given), -1).mean(1)
        fits = read is not None and read.losses.shape == losses.shape
        return read._replace(losses=losses) if read and fits else ExampleLosses(losses)

    def repeats(self, other: "Batch") -> bool:
        return self._order is not None and self._order == other._order

    def why_no_examples(self) -> str:
        reason = f"it cannot tell which part of the loss belongs to which of {self.size} ids"
        return (
            f"Cockpit ranks no examples: {reason if self.term else 'it does not know this loss'}. "
            "Pass one id for each example, and info={'individual_losses': ...}."
        )

    @property
    def nbytes(self) -> int:
        tensors = tensors_in((self.call and self.call.arguments, self.term and self.term.target))
        return sum(t.numel() * t.element_size() for t in tensors if not t.is_nested)

    @property
    def is_intact(self) -> bool:
        """A loop may fill the same tensors with its next batch."""
        return self.call is not None and list(map(version_of, self.inputs)) == self._versions

    @property
    def can_run_again(self) -> bool:
        return bool(self._route and self.is_intact and self.term and self.term.can_score_again)

    def find_route(self) -> None:
        """While the graph is there. Only a call of the whole model on plain data will do."""
        (node, prediction, recorder), call = self._graph, self.call
        if self.term is None or call is None or any(call.edges):
            return
        if self._inside is call:
            self._route = _within_the_model
        else:
            self._route = _outside_the_model(node, prediction, call, recorder)

    def watch_outputs(self, outputs: dict[Edge, Any], stack: ExitStack) -> None:
        own = (e for e, o in outputs.items() if o.shape[:1] == (self.size,) and o.call is self.call)

        def add(slot: int, gradients: Any) -> None:
            if (gradient := gradients[slot]) is not None:
                norms = wide(gradient.detach()).reshape(self.size or 1, -1).norm(dim=1)
                self.pulls = norms if self.pulls is None else self.pulls.hypot(norms)

        for node, slot in own:
            stack.callback(node.register_prehook(lambda g, slot=slot: add(slot, g)).remove)

    def leave_the_graph(self) -> None:
        self._graph = self._inside = None

    def keep(self, copies: bool) -> None:
        """For later steps, without the state that a replay of the call may have taken."""
        if self.call is not None and self.is_intact:
            self.call = self.call.without_state()
            if copies:
                self.call.arguments = map_tensors(self.call.arguments, Tensor.clone)
                self.inputs, self._versions = [], []

    def drop_call(self) -> None:
        self.call, self.inputs = None, []

    def losses_now(self, model: nn.Module) -> Tensor:
        """Of its examples at the present weights, with the dropout masks that it had."""
        with self._again(model, self._route is _within_the_model) as (_, losses):
            return losses.detach()

    def gradient_norm_now(self, model: nn.Module) -> float:
        """Of their mean."""
        with self._again(model, True) as (again, losses):
            found = norms(list(again.gradients(losses.nanmean()).values()))
        return math.hypot(*filter(None, found))

    @contextmanager
    def _again(self, model: nn.Module, with_graph: bool) -> Iterator[tuple[Rerun, Tensor]]:
        assert self.call is not None and self._route is not None and self.term is not None
        with torch.set_grad_enabled(with_graph), rerun(model, self.call.without_state()) as again:
            if (prediction := self._route(again.call())) is None:
                raise Skip("the loss could not be found again")
            yield again, self.term.losses(prediction)


def _within_the_model(output: Any) -> Tensor | None:
    node, _ = loss_node([tensor for tensor in tensors_in(output) if tensor.ndim < 2])
    return node and prediction_of(node, detached=False)


def _outside_the_model(
    node: Node, prediction: Tensor, call: Call, recorder: Recorder
) -> Route | None:
    chain, start = follow(prediction_edge(node), lambda edge: bool(recorder.output_at(edge)))
    if (output := recorder.output_at(start)) is None or output.call is not call:
        return None
    position = output.position
    if (difference := difference_below(node)) is None:
        return lambda returned: chain(tensors_in(returned)[position])
    # The graph keeps no target of a distance that is written by hand, only the difference.
    label = recorder.label_of(start.node)
    if label is None or (value := label.values.get(start.slot)) is None:
        return None
    sign = -1 if difference.next_functions[0][0] is None else 1
    target = wide(chain(value)) - sign * prediction
    return lambda returned: sign * (chain(tensors_in(returned)[position]) - target)


@dataclass(eq=False)
class StepBatches:
    """One step. Its numbers are tensors until an accelerator has been read.

    Attributes:
        size: The elements of its batches' first tensors.
        squares: By parameter, the squared norm of its gradient, with the loss `scale`.
        is_present: Whether the weights still are those that the step saw.
        is_control: Its batch may be kept, to be run again at a later spike.
        usual_loss: That of the steps before.
    """

    number: int
    batches: list[Batch] = field(default_factory=list)
    size: int = 0
    loss: Any = None
    square: Any = None
    scale: Any = None
    rate: Any = None
    squares: dict[Tensor, Any] = field(default_factory=dict)
    is_present: bool = True
    is_control: bool = False
    usual_loss: float = math.nan

    @property
    def norm(self) -> float | None:
        return None if self.square is None else float(self.square**0.5 / (self.scale or 1))

    def worst_batch(self) -> Batch | None:
        def mean(batch: Batch) -> float:
            return 0.0 if (found := batch.examples) is None else float(found.losses.nanmean())

        return max(reversed(self.batches), key=mean, default=None)

    def losses(self) -> Tensor | None:
        """Of all examples, on the CPU."""
        found = [batch.examples for batch in self.batches]
        if not found or None in found:
            return None
        return torch.cat([examples.losses.cpu() for examples in found if examples])
