"""The diagonal of the Hessian or the GGN from BackPACK, a few samples at a time."""

import math
from contextlib import nullcontext
from typing import NamedTuple

import torch
from backpack import backpack, extensions
from torch import Tensor, nn

from cockpit.capture.micro_batch import MicroBatch
from cockpit.capture.operators import own_generators
from cockpit.capture.precision import differing_sketches, sketch
from cockpit.capture.replay import replay
from cockpit.capture.step import CapturedStep
from cockpit.engines.backpack.extended import extended, quietly
from cockpit.engines.backpack.trace import Trace
from cockpit.engines.backpack.twin import Twin, Unsupported, UnsupportedBatch, reshaping
from cockpit.engines.backpack.twin_loss import twin_loss
from cockpit.engines.blocks import chunks

_CHUNK = 2**24
_LARGEST_SAMPLE = 2**27


class BatchDiagonal(NamedTuple):
    values: dict[int, Tensor]
    extension: str
    is_hessian: bool
    resampled: bool


def diagonal(
    step: CapturedStep, batch: MicroBatch, batch_size: int, kind: str, seed: int
) -> BatchDiagonal:
    """For one micro-batch. `kind` is "diag_h", "diag_ggn_exact" or "diag_ggn_mc".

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
    if per_sample > _LARGEST_SAMPLE:
        raise Unsupported(f"{extension.__name__} would hold {per_sample:.1e} values for one sample")

    as_matrix, criterion = extended(reshaping([outputs])), extended(loss.module)
    positions, weights = list(twin.weights), list(twin.weights.values())
    values = {position: torch.zeros_like(weight) for position, weight in twin.weights.items()}
    found = {position: torch.zeros_like(value) for position, value in expected.items()}
    twin_value = 0.0
    # DiagGGNMC takes no generator.
    drawing = own_generators(step.devices, seed).active if kind == "diag_ggn_mc" else nullcontext
    for rows in chunks(batch_size, per_sample, _CHUNK):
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


def _widest(twin: Twin) -> int:
    """The most values that one backpropagated vector turns into."""
    sizes = [layer.size for layer in twin.layers.values()]
    for layer in twin.layers.values():
        module = layer.module
        on_sequences = isinstance(module, nn.Linear) and len(layer.inputs[0].shape) > 2
        if on_sequences or isinstance(module, (nn.modules.conv._ConvNd, nn.Embedding)):
            sizes.append(module.get_parameter("weight").numel())
    return max(sizes)
