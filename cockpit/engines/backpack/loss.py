"""Turn a traced loss function into one of the loss modules that BackPACK knows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cockpit.capture.graph import Edge, edge_of
from cockpit.capture.terms import summands
from cockpit.engines.backpack.trace import Operation, Result
from cockpit.engines.backpack.twin import Unsupported, UnsupportedBatch

_LOSSES = ("cross_entropy", "nll_loss", "mse_loss", "binary_cross_entropy_with_logits")
_NO_CHANGE = ("reshape", "view", "to", "clone", "contiguous")


class TwinLoss(NamedTuple):
    """The loss is factor · module(prediction as a matrix, target), and the module sums."""

    module: nn.Module
    prediction: Result
    target: Tensor
    factor: float
    value: float


def terms_of(loss: Tensor, operations: dict[Edge, Operation]) -> list[tuple[Edge, float]]:
    """A traced loss as a weighted sum, in which loss functions stay whole."""
    return summands(edge_of(loss), 1.0, lambda e: e in operations and operations[e].name in _LOSSES)


def twin_loss(
    edge: Edge, factor: float, operations: dict[Edge, Operation], batch_size: int
) -> TwinLoss:
    """A traced term times a factor, as a constant times a loss module that BackPACK knows."""
    operation, averaged = operations.get(edge), False
    if operation is not None and operation.name in ("sum", "mean"):
        averaged = operation.name == "mean"
        operation = _producer(operation.args[0], operations)
    if operation is None or operation.name not in _LOSSES:
        raise Unsupported("it knows cross-entropy, squared error and binary cross-entropy only")

    (prediction, target, *_), options = operation.args, operation.kwargs
    if not isinstance(prediction, Result) or not isinstance(target, Tensor):
        raise Unsupported("it knows no target that depends on the parameters")
    if options.get("weight") is not None or options.get("pos_weight") is not None:
        raise Unsupported("it knows no class weights")
    module: nn.Module
    if operation.name in ("cross_entropy", "nll_loss"):
        prediction = _logits(operation, operations)
        _require_plain_classes(prediction, target, options)
        smoothing = options.get("label_smoothing", 0.0)
        module, count = nn.CrossEntropyLoss(reduction="sum", label_smoothing=smoothing), len(target)
    elif tuple(target.shape) != prediction.shape:
        raise Unsupported("it knows no target that is broadcast")
    elif operation.name == "mse_loss":
        module, count = nn.MSELoss(reduction="sum"), target.numel()
    elif target.numel() == batch_size and ((target == 0) | (target == 1)).all():
        module, count = nn.BCEWithLogitsLoss(reduction="sum"), batch_size
    else:
        raise Unsupported("it knows binary cross-entropy for one label of 0 or 1 only")
    if prediction.shape[:1] != (batch_size,):
        raise Unsupported("it needs the samples on the first axis of the prediction")
    if not isinstance(module, nn.CrossEntropyLoss):
        target = target.reshape(batch_size, -1)
    averaged |= options.get("reduction", "mean") == "mean"
    value = factor * float(operations[edge].output)
    return TwinLoss(module, prediction, target, factor / count if averaged else factor, value)


def _producer(value: Any, operations: dict[Edge, Operation]) -> Operation | None:
    """The operation that computed these numbers, looking through copies."""
    while isinstance(value, Result):
        operation = operations[value.edge]
        source = operation.args[0] if operation.args else None
        if operation.name not in _NO_CHANGE or getattr(source, "shape", None) != value.shape:
            return operation
        value = source
    return None


def _logits(operation: Operation, operations: dict[Edge, Operation]) -> Result:
    prediction = operation.args[0]
    producer = _producer(prediction, operations)
    if producer is not None and producer.name == "log_softmax":
        axis = producer.args[1] if len(producer.args) > 1 else producer.kwargs.get("dim")
        if axis in (1, -1):
            return producer.args[0]
    if operation.name == "nll_loss":
        raise Unsupported("it knows nll_loss only after log_softmax")
    return prediction


def _require_plain_classes(logits: Result, target: Tensor, options: dict[str, Any]) -> None:
    if len(logits.shape) != 2:
        raise Unsupported("it is used for one label per sample only")
    if target.is_floating_point():
        if not torch.allclose(target.sum(1), target.new_ones(()), rtol=0, atol=1e-6):
            raise UnsupportedBatch("it is wrong for probability targets that do not sum to 1")
    elif (target == options.get("ignore_index", -100)).any():
        raise UnsupportedBatch("it is wrong for ignored targets such as -100")
