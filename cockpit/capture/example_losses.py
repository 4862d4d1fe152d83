"""Each example's loss and margin, from what the user's own pass has saved.

This runs at every step. So it looks only at the top of the graph, and waits for no accelerator.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cockpit.capture.calls import Call
from cockpit.capture.criteria import LOG_SOFTMAX, difference_below, is_layer
from cockpit.capture.graph import RESHAPES, Edge, Node, inputs_of, saved, signed
from cockpit.capture.recorder import Recorder
from cockpit.capture.terms import LOSS_FUNCTIONS, NLL
from cockpit.vectors import wide

_MOST_NODES, _DEEPEST, _MOST_SOFT_LABELS, _MOST_COPIED = 48, 24, 2**20, 2**22
_CLASSES = ("classes", "binary")


class ExampleLosses(NamedTuple):
    """One number for each example. The last three are known where it has one class.

    Attributes:
        losses: The mean over its targets that count, or NaN if none does.
        margins: The log-probability of its label, less that of the likeliest other class.
        rivals: That other class.
    """

    losses: Tensor
    margins: Tensor | None = None
    labels: Tensor | None = None
    rivals: Tensor | None = None


class Rows(NamedTuple):
    """How many examples a tensor holds, and whether its first axis is time instead."""

    size: int
    time_first: bool = False

    def table(self, values: Tensor) -> Tensor:
        return values.reshape(-1, self.size).T if self.time_first else values.reshape(self.size, -1)


def loss_node(
    roots: Sequence[Tensor], recorder: Recorder | None = None
) -> tuple[Node, Call | None]:
    """The nearest loss function, by preference one of classes, and the call that it lies in."""
    queue: list[tuple[Node, Call | None]] = [(r.grad_fn, None) for r in roots if r.grad_fn]
    best: tuple[int, Node, Call | None] = 0, None, None
    for node, call in islice(queue, _MOST_NODES):
        label, name = recorder and recorder.label_of(node), node.name()
        output = next(iter(label.outputs.values()), None) if label else None
        if (
            output is not None
            and len(output.shape) > 1
            and name not in (LOG_SOFTMAX, *LOSS_FUNCTIONS)
        ):
            continue  # a prediction, which no known function scores
        call = output.call if output is not None and len(output.shape) < 2 else call
        if LOSS_FUNCTIONS.get(name) is NLL:
            return node, call
        rank = 2 if name == LOG_SOFTMAX or name.startswith("BinaryCross") else 1
        if rank == 2 or name in LOSS_FUNCTIONS or difference_below(node):
            best = (rank, node, call) if rank > best[0] else best
        elif not is_layer(node):
            queue += [(below, call) for below, _ in node.next_functions if below is not None]
    return best[1:]


def prediction_of(node: Node, detached: bool = True) -> Tensor | None:
    """What the loss function got. For a hand-written distance, that is the difference."""
    is_first = node.next_functions[0][0] is not None
    name = "result" if node.name() == LOG_SOFTMAX else "self" if is_first else "target"
    return saved(node, name) if detached else getattr(node, f"_saved_{name}")


class LossTerm:
    """One loss function of the user's graph. It keeps its targets, and no part of the graph.

    Attributes:
        has_classes: Whether it is a cross-entropy.
        is_a_difference: Whether it is a distance that is written by hand.
        rows: None where nothing shows which of its elements belong to which example.
        read: Its values, once the backward pass has shown which elements count.
    """

    def __init__(self, node: Node, prediction: Tensor, size: int | None, stack: ExitStack) -> None:
        name = node.name()
        self.read: ExampleLosses | None = None
        known, edge = LOSS_FUNCTIONS.get(name), prediction_edge(node)
        self.has_classes = name == LOG_SOFTMAX or (known is not None and known.kind in _CLASSES)
        self.is_a_difference = known is None and name != LOG_SOFTMAX
        axis = signed(node._saved_dim) if name == LOG_SOFTMAX else 1 if known is NLL else None
        self._axis = axis and axis % prediction.ndim
        self.rows = _rows_of(edge, size, self._axis) if size else None
        self._counted: Tensor | None = None
        self.target: Tensor | None = None
        self._function: Callable[[Tensor], Tensor] | None = None
        if name == LOG_SOFTMAX:
            self._after_gradient(node, partial(self._read_soft_labels, prediction), stack)
            return
        if known is None:
            self._function = torch.abs if name == "AbsBackward0" else torch.square
        else:
            self._prepare(node)
        values, classes = self._elements(prediction), self._classes(prediction, name)
        if Edge(node, 0).is_scalar:
            self.read = ExampleLosses(self._means(values), *classes)
        else:
            self._after_gradient(node, partial(self._read_masked, values, classes), stack)

    @property
    def can_score_again(self) -> bool:
        return self._function is not None and self.read is not None

    def losses(self, prediction: Tensor) -> Tensor:
        """Of the same examples, for another prediction."""
        return self._means(self._elements(prediction))

    def _prepare(self, node: Node) -> None:
        known, is_second = LOSS_FUNCTIONS[node.name()], node.next_functions[0][0] is None
        # The user may fill the same tensor with the next batch.
        self.target = target = (
            (node._saved_self if is_second else node._saved_target).detach().clone()
        )
        options = {name: getattr(node, f"_saved_{name}") for name in known.options}
        if known is NLL:
            options["ignore_index"] = signed(options["ignore_index"])
            self._counted = target != options["ignore_index"]
        self._function = partial(known.function, target=target, reduction="none", **options)

    def _elements(self, prediction: Tensor) -> Tensor:
        assert self._function is not None
        return wide(self._function(prediction))

    def _means(self, values: Tensor) -> Tensor:
        rows, counted = self.rows or Rows(1), self._counted
        if counted is None:
            return rows.table(values).mean(1)
        if values.shape == (rows.size,):
            return values.where(counted, math.nan)
        return rows.table(values.where(counted, 0)).sum(1) / rows.table(counted).sum(1)

    def _classes(self, prediction: Tensor, name: str) -> tuple[Tensor, ...]:
        labels = self.target
        if not self.has_classes or labels is None or self.rows != Rows(labels.numel()):
            return ()
        if self._axis is not None:
            return _margins(prediction.reshape(labels.numel(), -1), labels.reshape(-1))
        logits = wide(prediction).reshape(-1)
        logits = logits if "Logits" in name else logits.logit(1e-7)
        is_one = labels.reshape(-1) > 0.5
        return logits.where(is_one, -logits), is_one.long(), (~is_one).long()

    @staticmethod
    def _after_gradient(node: Node, read: Callable[[Tensor], None], stack: ExitStack) -> None:
        def hook(gradients: Any) -> None:
            if waiting and gradients[0] is not None:
                # Whatever goes wrong here, the user's pass must go on.
                with torch.no_grad(), suppress(Exception):
                    waiting.pop()(gradients[0].detach())

        waiting = [read]  # It lets go of its tensors when it has run.
        stack.callback(node.register_prehook(hook).remove)

    def _read_masked(self, values: Tensor, classes: tuple[Tensor, ...], gradient: Tensor) -> None:
        counted = (gradient != 0).reshape(values.shape)
        self._counted = counted if self._counted is None else self._counted & counted
        self.read = ExampleLosses(self._means(values), *classes)

    def _read_soft_labels(self, scores: Tensor, gradient: Tensor) -> None:
        """However the loss picks or weighs log-probabilities, their gradient is its labels."""
        axis = self._axis or 0
        totals = wide(gradient).sum(axis, keepdim=True)
        shares, self._counted = gradient / totals, totals.squeeze(axis) < 0
        self._function = lambda logs: -(shares * logs).where(shares != 0, 0).sum(axis)
        has_one = axis > 0 and self.rows == Rows(totals.numel())
        labels = shares.argmax(axis).reshape(-1) if has_one else None
        classes = () if labels is None else _margins(scores.reshape(len(labels), -1), labels)
        self.read = ExampleLosses(self.losses(scores), *classes)
        if shares.numel() > _MOST_SOFT_LABELS:
            self._function = None


def _margins(scores: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    if scores.shape[1] < 2:
        return ()
    labels = labels.long().clamp(0, scores.shape[1] - 1)  # Ignored ones do not count anyway.
    if len(labels) > (rows := max(1, _MOST_COPIED // scores.shape[1])):
        parts = map(_margins, scores.split(rows), labels.split(rows))
        return tuple(map(torch.cat, zip(*parts, strict=True)))
    places = labels.unsqueeze(1)
    best, rivals = scores.scatter(1, places, -math.inf).max(1)
    return wide(scores.gather(1, places).squeeze(1) - best), labels, rivals


def prediction_edge(node: Node) -> Edge:
    """Where the model's prediction enters the loss function."""
    if node.name() == LOG_SOFTMAX:
        return Edge(node, 0)
    return inputs_of((node.name() not in LOSS_FUNCTIONS and difference_below(node)) or node)[0]


def _rows_of(edge: Edge, size: int, class_axis: int | None) -> Rows | None:
    """A loss mostly gets its tokens flattened, so the graph has to show the batch's axis."""
    shape = edge.shape
    for _ in range(_DEEPEST):
        if shape[:1] == (size,) and class_axis != 0:
            return Rows(size)
        if shape[1:2] == (size,) and (len(shape) > 2 or class_axis is None):
            return Rows(size, time_first=True)
        if not (below := [e for e in inputs_of(edge.node) if len(e.shape) > 1 or len(shape) < 2]):
            return None
        name, edge = edge.node.name(), below[0]
        keeps_the_order = name in RESHAPES or (
            edge.shape[:1] == shape[:1] and not name.startswith(("Index", "Transpose", "Permute"))
        )
        if not keeps_the_order or not shape or shape[0] % size:
            return None
        shape = edge.shape
    return None


def call_below(node: Node, recorder: Recorder) -> Call | None:
    """The one whose output this loss function scores."""
    edge = prediction_edge(node)
    for _ in range(_DEEPEST):
        if (label := recorder.label_of(edge.node)) is not None and edge.slot in label.outputs:
            return label.outputs[edge.slot].call
        if not (below := inputs_of(edge.node)):
            break
        edge = below[0]
    return None
