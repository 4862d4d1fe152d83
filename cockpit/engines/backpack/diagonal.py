"""The diagonal of the Hessian or the GGN from BackPACK, a few samples at a time."""

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from backpack import backpack, extensions
from torch import Tensor, nn

from cockpit import limits
from cockpit.capture.graph import Edge, edge_of
from cockpit.capture.micro_batch import MicroBatch
from cockpit.capture.operators import own_generators
from cockpit.capture.precision import differing_sketches, sketch
from cockpit.capture.replay import replay
from cockpit.capture.step import CapturedStep
from cockpit.capture.terms import summands
from cockpit.engines.backpack.twin import (
    Operation,
    Result,
    Trace,
    Twin,
    Unsupported,
    UnsupportedBatch,
    extended,
    quietly,
    reshaping,
)
from cockpit.engines.blocks import chunks
from cockpit.text import duration

_CHUNK = 2**24
_LARGEST_SAMPLE = 2**27
# BackPACK holds several tensors of a chunk's size at once.
_BYTES_PER_VALUE = 48
# Beyond this, probes are the cheaper route: in backward passes under a budget, and in seconds.
_MOST_PASSES, _LONGEST = 16, 30.0
_SECONDS_PER_VALUE, _SECONDS_PER_ROW = 1e-9, 1e-5


class BatchDiagonal(NamedTuple):
    values: dict[int, Tensor]
    extension: str
    is_hessian: bool
    resampled: bool


def diagonal(
    step: CapturedStep, batch: MicroBatch, batch_size: int, kind: str, seed: int, is_a_choice: bool
) -> BatchDiagonal:
    """For one micro-batch. `kind` is "diag_h", "diag_ggn_exact" or "diag_ggn_mc".

    Args:
        is_a_choice: Probes would do too, so it is refused where it would take long.

    Raises:
        Unsupported: Where BackPACK would fail, or be wrong without a warning.
    """
    trace = Trace()
    again = replay(step, batch, forward_only=True, during_forward=trace.following)
    loss = twin_loss(again.loss, trace.operations, batch_size)
    twin = Twin(trace.operations, loss.prediction, step.weights, batch_size)
    sketches = (
        {i: sketch(g) for i, g in again.gradient.items()} if again.resampled else batch.sketches
    )
    expected = {position: value / step.scale for position, value in sketches.items()}
    tolerance, resampled = again.tolerance, again.resampled
    user_loss = float(again.loss.detach())
    del trace, again

    outputs = math.prod(loss.prediction.shape[1:])
    curved = bool(twin.smooth_layers)
    # BackPACK backpropagates this many vectors per sample.
    if kind == "diag_ggn_mc":
        extension, vectors = extensions.DiagGGNMC, 1
    elif kind == "diag_h" and curved:
        if not twin.knows_hessian:
            raise Unsupported("DiagHessian knows no branches, scalings, BatchNorm or Embedding")
        extension = extensions.DiagHessian
        vectors = outputs + 2 * sum(layer.size for layer in twin.smooth_layers)
    else:
        extension, vectors = extensions.DiagGGNExact, outputs
    per_sample = vectors * _widest(twin)
    room = limits.current().room / _BYTES_PER_VALUE
    if per_sample > min(_LARGEST_SAMPLE, room):
        raise Unsupported(f"{extension.__name__} would hold {per_sample:.1e} values for one sample")

    slices = list(chunks(batch_size, per_sample, int(min(_CHUNK, room))))
    if is_a_choice:
        _require_speed(twin, extension.__name__, vectors, batch_size * per_sample, len(slices))

    as_matrix, criterion = extended(reshaping([outputs])), extended(loss.module)
    positions, weights = list(twin.weights), list(twin.weights.values())
    values = {position: torch.zeros_like(weight) for position, weight in twin.weights.items()}
    found = {position: torch.zeros_like(value) for position, value in expected.items()}
    twin_value = 0.0
    # DiagGGNMC takes no generator.
    drawing = own_generators(step.devices, seed).active if kind == "diag_ggn_mc" else nullcontext
    for rows in limits.paced(slices, len(slices)):
        active = extension()
        with quietly(), drawing(), torch.enable_grad(), backpack(active):
            prediction, target = as_matrix(twin(rows)), loss.target[rows]
            value = criterion(prediction, target.to(prediction) if target.ndim > 1 else target)
            gradients = torch.autograd.grad(value, weights)
        twin_value += loss.factor * float(value.detach())
        for position, weight, gradient in zip(positions, weights, gradients, strict=True):
            values[position].add_(vars(weight).pop(active.savefield), alpha=loss.factor)
            found[position].add_(sketch(gradient), alpha=loss.factor)
    same_loss = math.isclose(twin_value, user_loss, rel_tol=tolerance, abs_tol=1e-3 * tolerance)
    if not same_loss or differing_sketches(found, expected, tolerance):
        raise UnsupportedBatch("its twin of the model does not give the step's loss and gradient")
    return BatchDiagonal(values, extension.__name__, kind == "diag_h" or not curved, resampled)


def _require_speed(twin: Twin, name: str, vectors: int, values: int, slices: int) -> None:
    within = limits.current()
    if vectors > max(_MOST_PASSES, within.passes):
        raise Unsupported(f"{name} would take {vectors:,} backward passes")
    # BackPACK loops over the rows of an embedding in Python.
    rows = sum(getattr(layer.module, "num_embeddings", 0) for layer in twin.layers.values())
    seconds = _SECONDS_PER_VALUE * values + _SECONDS_PER_ROW * rows * slices
    if seconds > min(4 * within.ample, _LONGEST):
        raise Unsupported(f"{name} would take {duration(seconds)} or so")


def _widest(twin: Twin) -> int:
    """The most values that one backpropagated vector turns into."""
    sizes = [layer.size for layer in twin.layers.values()]
    for layer in twin.layers.values():
        module = layer.module
        on_sequences = isinstance(module, nn.Linear) and len(layer.inputs[0].shape) > 2
        if on_sequences or isinstance(module, (nn.modules.conv._ConvNd, nn.Embedding)):
            sizes.append(module.get_parameter("weight").numel())
    return max(sizes)


_LOSSES = ("cross_entropy", "nll_loss", "mse_loss", "binary_cross_entropy_with_logits")
_NO_CHANGE = ("reshape", "view", "to", "clone", "contiguous")


class TwinLoss(NamedTuple):
    """The loss is factor · module(prediction as a matrix, target), and the module sums."""

    module: nn.Module
    prediction: Result
    target: Tensor
    factor: float


def twin_loss(loss: Tensor, operations: dict[Edge, Operation], batch_size: int) -> TwinLoss:
    """A traced loss as a constant times one of the loss modules that BackPACK knows."""
    terms = summands(
        edge_of(loss), 1.0, lambda e: e in operations and operations[e].name in _LOSSES
    )
    if len(terms) != 1:
        raise Unsupported("it knows no term outside the loss module")
    ((edge, factor),) = terms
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
    return TwinLoss(module, prediction, target, factor / count if averaged else factor)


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
